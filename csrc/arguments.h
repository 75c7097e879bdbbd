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

inline Layout layout_of(const Tensor& tensor, const char* name) {
  const DType dtype = dtype_of(tensor);
  check_has_memory(tensor, name);
  return {tensor.const_data_ptr(), dtype, tensor.dim(), tensor.sizes().data(),
          tensor.strides().data()};
}

inline void check_beside(const Tensor& tensor, const char* name, const Tensor& input) {
  const bool beside = input.is_cpu() ? tensor.is_cpu()
                                     : tensor.is_cuda() && input.is_cuda() &&
                                           tensor.get_device_index() == input.get_device_index();
  STD_TORCH_CHECK(beside, "expected ", name, " on the input's device, ", device_name(input),
                  ", but found it on ", device_name(tensor));
}

// The memory of a contiguous tensor of `numel` elements on the device of `input`.
inline void* buffer_of(const Tensor& tensor, const char* name, ScalarType type, int64_t numel,
                       const Tensor& input) {
  using torch::headeronly::toString;
  check_beside(tensor, name, input);
  STD_TORCH_CHECK(scalar_type_of(tensor) == type, "expected ", name, " to be ",
                  type == ScalarType::Long ? "int64" : toString(type), ", but found ",
                  toString(scalar_type_of(tensor)));
  check_has_memory(tensor, name);
  STD_TORCH_CHECK(tensor.numel() == numel, "expected ", name, " to have ", numel,
                  " elements, but found ", tensor.numel());
  STD_TORCH_CHECK(tensor.is_contiguous(), "expected ", name, " to be contiguous");
  return tensor.mutable_data_ptr();
}

// State lives in int64 tensors, whatever the fields of its records are.
template <class Record>
Record* records_of(const Tensor& state, const char* name, int64_t count, const Tensor& input) {
  const int64_t words = count * static_cast<int64_t>(sizeof(Record) / sizeof(int64_t));
  return static_cast<Record*>(buffer_of(state, name, ScalarType::Long, words, input));
}

}  // namespace hx
