// A tensor as the kernels see it: a pointer and strides, in the order that memory is best read.
#pragma once

#include <cstdint>

#include "core/elements.h"
#include "core/portable.h"

namespace hx {

// Enough for any tensor: axes of size 1 are dropped, and the element count fits in 63 bits.
constexpr int kMaxAxes = 63;

struct Axis {
  int64_t size;
  int64_t stride;  // In elements.
};

struct View {
  const void* data;
  DType dtype;
  int64_t numel;
  int64_t repeats;  // How often each element counts: broadcast axes are read once.
  int rank;  // At least 1. axes[0] is the innermost.
  Axis axes[kMaxAxes];

  HX_HOST_DEVICE int64_t offset_of(int64_t index) const {
    int64_t offset = 0;
    for (int axis = 0; axis < rank - 1; ++axis) {
      offset += index % axes[axis].size * axes[axis].stride;
      index /= axes[axis].size;
    }
    return offset + index * axes[rank - 1].stride;
  }
};

// Statistics do not depend on order, so a tensor that is dense in any order becomes one flat run.
inline View view_in_memory_order(const void* data, DType dtype, int64_t rank, const int64_t* sizes,
                                 const int64_t* strides) {
  View view;
  view.data = data;
  view.dtype = dtype;
  view.numel = 1;
  view.repeats = 1;
  view.rank = 1;
  view.axes[0] = {1, 1};
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (sizes[dim] == 0) view.numel = 0;
  }
  if (view.numel == 0) return view;

  int count = 0;
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (sizes[dim] == 1 || strides[dim] == 0) {
      view.repeats *= sizes[dim];
      continue;
    }
    view.numel *= sizes[dim];
    int place = count++;
    for (; place > 0 && view.axes[place - 1].stride > strides[dim]; --place) {
      view.axes[place] = view.axes[place - 1];
    }
    view.axes[place] = {sizes[dim], strides[dim]};
  }
  for (int axis = 1; axis < count; ++axis) {
    Axis& inner = view.axes[view.rank - 1];
    if (view.axes[axis].stride == inner.size * inner.stride) {
      inner.size *= view.axes[axis].size;
    } else {
      view.axes[view.rank++] = view.axes[axis];
    }
  }
  return view;
}

}  // namespace hx
