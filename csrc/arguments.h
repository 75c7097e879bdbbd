// From torch's tensors to what the kernels take, with every check that memory safety needs.
#pragma once

// The oldest torch that one binary runs on. It must not reach the file that includes pybind11.
#define TORCH_TARGET_VERSION 0x020a000000000000

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>

#include "core/view.h"

namespace hx {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Tensor::scalar_type() throws on dtypes that are newer than the target version.
inline ScalarType scalar_type_of(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return static_cast<ScalarType>(code);
}

inline std::string device_name(const Tensor& tensor) {
  if (tensor.is_cpu()) return "cpu";
  return tensor.is_cuda() ? "cuda:" + std::to_string(tensor.get_device_index()) : "another device";
}

inline DType dtype_of(const Tensor& tensor) {
  const ScalarType type = scalar_type_of(tensor);
#define HX_MATCH(name, element) \
  if (type == ScalarType::name) return DType::name;
  HX_FOR_EACH_DTYPE(HX_MATCH)
#undef HX_MATCH
  STD_TORCH_CHECK(false, "expected a real, integer or bool tensor, but found dtype ",
                  torch::headeronly::toString(type));
}

inline void check_has_memory(const Tensor& tensor, const char* name) {
  int32_t layout;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  STD_TORCH_CHECK(layout == aoti_torch_layout_strided(), "expected ", name,
                  " to be a dense tensor, but found another layout");
  if (tensor.numel() == 0) return;

  // FSDP frees a parameter by shrinking its storage and leaves its shape.
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  const int64_t needed = (last + 1) * static_cast<int64_t>(tensor.element_size());
  STD_TORCH_CHECK(needed <= bytes && tensor.const_data_ptr(), "expected ", name, " to have ",
                  needed, " bytes of storage, but found ", bytes, "; it has been freed");
}

inline View view_of(const Tensor& tensor) {
  const DType dtype = dtype_of(tensor);
  check_has_memory(tensor, "the input");
  return view_in_memory_order(tensor.const_data_ptr(), dtype, tensor.dim(), tensor.sizes().data(),
                              tensor.strides().data());
}

// The memory of a state tensor, which holds `words` int64 values beside `input`.
inline int64_t* state_words(const Tensor& state, const char* name, int64_t words,
                            const Tensor& input) {
  STD_TORCH_CHECK(state.is_cpu() == input.is_cpu() && state.is_cuda() == input.is_cuda() &&
                      (state.is_cpu() || state.get_device_index() == input.get_device_index()),
                  "expected ", name, " on the input's device, ", device_name(input),
                  ", but found it on ", device_name(state));
  STD_TORCH_CHECK(scalar_type_of(state) == ScalarType::Long, "expected ", name,
                  " to be int64, but found ", torch::headeronly::toString(scalar_type_of(state)));
  check_has_memory(state, name);
  STD_TORCH_CHECK(state.numel() == words, "expected ", name, " to have ", words,
                  " elements, but found ", state.numel());
  STD_TORCH_CHECK(state.is_contiguous(), "expected ", name, " to be contiguous");
  return static_cast<int64_t*>(state.mutable_data_ptr());
}

}  // namespace hx
