// The ops' arguments, free of torch's types, and the checks that memory safety needs.
#pragma once

#include <torch/headeronly/util/Exception.h>

#include <optional>
#include <string>

#include "core/view.h"

namespace hx {

// The index of a CUDA device, or one of these.
constexpr int kCpu = -1, kOtherDevice = -2;

inline std::string device_name(int device) {
  if (device == kCpu) return "cpu";
  return device == kOtherDevice ? "another device" : "cuda:" + std::to_string(device);
}

// A dense tensor whose memory is all there. It owns nothing.
struct TensorRef : Layout {
  int device;

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int64_t dim = rank - 1; dim >= 0; --dim) {
      if (sizes[dim] != 1 && strides[dim] != expected) return numel() == 0;
      expected *= sizes[dim];
    }
    return true;
  }

  // FSDP frees a parameter by shrinking its storage, and leaves its shape.
  int64_t storage_bytes_needed(int64_t storage_offset) const {
    return numel() == 0 ? 0 : (storage_offset + span()) * size_of(dtype);
  }
};

inline void check_on(int device, const TensorRef& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.device == device, "expected ", name, " on the input's device, ",
                  device_name(device), ", but found it on ", device_name(tensor.device));
}

// The memory of a contiguous tensor of `numel` elements on `device`.
inline void* buffer_of(const TensorRef& tensor, const char* name, DType dtype, int64_t numel,
                       int device) {
  check_on(device, tensor, name);
  STD_TORCH_CHECK(tensor.dtype == dtype, "expected ", name, " to be ",
                  dtype == DType::Long ? "int64" : name_of(dtype), ", but found ",
                  name_of(tensor.dtype));
  STD_TORCH_CHECK(tensor.numel() == numel, "expected ", name, " to have ", numel,
                  " elements, but found ", tensor.numel());
  STD_TORCH_CHECK(tensor.is_contiguous(), "expected ", name, " to be contiguous");
  return const_cast<void*>(tensor.data);
}

// State lives in int64 tensors, whatever the fields of its records are.
template <class Record>
Record* records_of(const TensorRef& state, const char* name, int64_t count, int device) {
  const int64_t words = count * static_cast<int64_t>(sizeof(Record) / sizeof(int64_t));
  return static_cast<Record*>(buffer_of(state, name, DType::Long, words, device));
}

// `count` equal-width bins from `low` to `high`, or logarithmic ones where it is 0.
struct BinsArgument {
  int64_t count;
  double low;
  double high;
};

// As in the schema in ops.cpp.
struct AccumulateArguments {
  TensorRef input;
  TensorRef record;  // Bare moments, or a site state, which starts with them.
  std::optional<TensorRef> counters;
  int64_t order;
  BinsArgument bins;
  std::optional<TensorRef> loss_scale;
  std::optional<TensorRef> mask;
  std::optional<TensorRef> channels;
  int64_t channel_dim;
  std::optional<TensorRef> workspace;
};

// The op's body, which the dispatcher and direct_call.cpp share.
void check_and_accumulate(const AccumulateArguments& arguments);

}  // namespace hx
