// A tensor as the kernels see it: a pointer and strides, with as few axes as will do.
#pragma once

#include <cstdint>

#include "core/elements.h"
#include "core/portable.h"

namespace hx {

// Enough for any tensor: axes of size 1 are dropped, and the element count fits in 63 bits.
constexpr int kMaxAxes = 63;
constexpr int64_t kNoChannelDim = -1;

// A tensor as torch describes it. Strides count elements.
struct Layout {
  const void* data;
  DType dtype;
  int64_t rank;
  const int64_t* sizes;
  const int64_t* strides;

  int64_t numel() const {
    // Unsigned, because the sizes of an empty tensor may overflow before they reach their 0.
    uint64_t product = 1;
    for (int64_t dim = 0; dim < rank; ++dim) product *= sizes[dim];
    return static_cast<int64_t>(product);
  }

  // From the first element to just past the last.
  int64_t span() const {
    int64_t last = 0;
    for (int64_t dim = 0; dim < rank; ++dim) last += (sizes[dim] - 1) * strides[dim];
    return last + 1;
  }
};

struct Axis {
  int64_t size;
  int64_t stride;
  int64_t mask_stride;
};

struct Offset {
  int64_t element;
  int64_t mask;
};

struct View {
  const void* data;
  const uint8_t* mask;  // Non-zero keeps an element. Null keeps all.
  DType dtype;
  int rank;         // At least 1. axes[0] is the innermost.
  int64_t numel;    // Of one channel: the product of the sizes of `axes`.
  int64_t repeats;  // How often each element counts: broadcast axes are read once.
  Axis channel;     // Not among `axes`. Of size 1 where there are no channels.
  Axis axes[kMaxAxes];

  HX_HOST_DEVICE Offset offset_of(int64_t index) const {
    Offset offset{0, 0};
    for (int axis = 0; axis < rank - 1; ++axis) {
      const int64_t place = index % axes[axis].size;
      index /= axes[axis].size;
      offset.element += place * axes[axis].stride;
      offset.mask += place * axes[axis].mask_stride;
    }
    const Axis& outermost = axes[rank - 1];
    return {offset.element + index * outermost.stride, offset.mask + index * outermost.mask_stride};
  }
};

namespace detail {

// To sort axes by. Unsigned, so that a stride of 0 sorts outermost.
inline uint64_t reach(int64_t stride) { return static_cast<uint64_t>(stride) - 1; }

inline View view_without_axes(const Layout& tensor) {
  View view;
  view.data = tensor.data;
  view.mask = nullptr;
  view.dtype = tensor.dtype;
  view.rank = 1;
  view.numel = view.repeats = 1;
  view.channel = {1, 0, 0};
  view.axes[0] = {1, 1, 0};
  for (int64_t dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.sizes[dim] == 0) view.numel = 0;
  }
  return view;
}

// Takes the first `count` axes, and joins neighbours that step through memory as one.
inline void join_axes(View& view, int count) {
  for (int axis = 0; axis < count; ++axis) view.numel *= view.axes[axis].size;
  for (int axis = 1; axis < count; ++axis) {
    Axis& inner = view.axes[view.rank - 1];
    const Axis outer = view.axes[axis];
    if (outer.stride == inner.size * inner.stride &&
        outer.mask_stride == inner.size * inner.mask_stride) {
      inner.size *= outer.size;
    } else {
      view.axes[view.rank++] = outer;
    }
  }
}

}  // namespace detail

// For statistics, which do not depend on order: a tensor that is dense in any order becomes one
// flat run. `mask` has the sizes of the tensor's leading dimensions.
inline View view_in_memory_order(const Layout& tensor, const Layout* mask = nullptr,
                                 int64_t channel_dim = kNoChannelDim) {
  View view = detail::view_without_axes(tensor);
  if (view.numel == 0) return view;
  if (mask) view.mask = static_cast<const uint8_t*>(mask->data);

  using detail::reach;
  int count = 0;
  for (int64_t dim = 0; dim < tensor.rank; ++dim) {
    const int64_t mask_stride = mask && dim < mask->rank ? mask->strides[dim] : 0;
    const Axis axis{tensor.sizes[dim], tensor.strides[dim], mask_stride};
    if (dim == channel_dim) {
      view.channel = axis;
    } else if (axis.size == 1 || (axis.stride == 0 && axis.mask_stride == 0)) {
      view.repeats *= axis.size;
    } else {
      int place = count++;
      for (; place > 0 && reach(view.axes[place - 1].stride) > reach(axis.stride); --place) {
        view.axes[place] = view.axes[place - 1];
      }
      view.axes[place] = axis;
    }
  }
  detail::join_axes(view, count);
  return view;
}

// For copies: index i is the i-th element in row-major order.
inline View view_in_index_order(const Layout& tensor) {
  View view = detail::view_without_axes(tensor);
  if (view.numel == 0) return view;
  int count = 0;
  for (int64_t dim = tensor.rank - 1; dim >= 0; --dim) {
    if (tensor.sizes[dim] != 1) view.axes[count++] = {tensor.sizes[dim], tensor.strides[dim], 0};
  }
  detail::join_axes(view, count);
  return view;
}

}  // namespace hx
