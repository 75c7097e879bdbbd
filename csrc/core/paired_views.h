// Two tensors of one shape, as views in which the same index means the same place.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/view.h"

namespace hx {

struct PairedViews {
  View a;
  View b;
  View places;  // It has no memory: the offset of an index is that place's row-major index.
};

// In the memory order of `a`, so that two tensors that are dense in the same order become flat
// runs. They must not be empty.
inline PairedViews paired_views(const Layout& a, const Layout& b) {
  struct Dim {
    int64_t size, of_a, of_b, of_places;
  } dims[kMaxAxes];
  int count = 0;
  for (int64_t dim = a.rank - 1, inside = 1; dim >= 0; inside *= a.sizes[dim--]) {
    if (a.sizes[dim] != 1) dims[count++] = {a.sizes[dim], a.strides[dim], b.strides[dim], inside};
  }
  std::stable_sort(dims, dims + count, [](const Dim& inner, const Dim& outer) {
    return detail::reach(inner.of_a) < detail::reach(outer.of_a);
  });
  const auto view_of = [&](const Layout& tensor, int64_t Dim::* stride) {
    View view = detail::view_without_axes(tensor);
    for (int i = 0; i < count; ++i) view.axes[i] = {dims[i].size, dims[i].*stride, 0};
    detail::join_axes(view, count);
    return view;
  };
  return {view_of(a, &Dim::of_a), view_of(b, &Dim::of_b), view_of(a, &Dim::of_places)};
}

}  // namespace hx
