// From the tensors of the LibTorch stable ABI to what the kernels take.
#pragma once

// The oldest torch that one binary runs on. It must not reach the files that include pybind11.
#define TORCH_TARGET_VERSION 0x020a000000000000

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "arguments.h"

namespace hx {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline DType dtype_of(const Tensor& tensor) {
  // Tensor::scalar_type() throws on dtypes that are newer than the target version.
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  const auto type = static_cast<ScalarType>(code);
#define HX_MATCH(name, element) \
  if (type == ScalarType::name) return DType::name;
  HX_FOR_EACH_DTYPE(HX_MATCH)
#undef HX_MATCH
  STD_TORCH_CHECK(false, "expected a real, integer or bool tensor, but found dtype ",
                  torch::headeronly::toString(type));
}

inline TensorRef to_read(const Tensor& tensor, const char* name) {
  const DType dtype = dtype_of(tensor);
  int32_t layout;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  STD_TORCH_CHECK(layout == aoti_torch_layout_strided(), "expected ", name,
                  " to be a dense tensor, but found another layout");
  const int device = tensor.is_cpu()    ? kCpu
                     : tensor.is_cuda() ? tensor.get_device_index()
                                        : kOtherDevice;
  const auto sizes = tensor.sizes();
  const TensorRef ref{{tensor.const_data_ptr(), dtype, static_cast<int64_t>(sizes.size()),
                       sizes.data(), tensor.strides().data()},
                      device};
  if (const int64_t needed = ref.storage_bytes_needed(tensor.storage_offset())) {
    int64_t bytes;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
    STD_TORCH_CHECK(needed <= bytes && ref.data, "expected ", name, " to have ", needed,
                    " bytes of storage, but found ", bytes, "; it has been freed");
  }
  return ref;
}

inline TensorRef to_write(const Tensor& tensor, const char* name) {
  TensorRef ref = to_read(tensor, name);
  ref.data = tensor.mutable_data_ptr();
  return ref;
}

inline std::optional<TensorRef> to_read(const std::optional<Tensor>& tensor, const char* name) {
  return tensor ? std::optional(to_read(*tensor, name)) : std::nullopt;
}

inline std::optional<TensorRef> to_write(const std::optional<Tensor>& tensor, const char* name) {
  return tensor ? std::optional(to_write(*tensor, name)) : std::nullopt;
}

}  // namespace hx
