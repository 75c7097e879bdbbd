// How two tensors differ: the record, the float64 sums that it is made from, and its merge.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/moments.h"
#include "core/portable.h"

namespace hx {

// Of the places where both are finite. All zeros is the empty record, and
// pyhookext/kernels/difference_in_torch.py mirrors the layout.
struct Difference {
  int64_t finite;
  int64_t mismatched;  // The other places, unless both hold NaN or the same infinity.
  int64_t max_index;   // The first of max_difference, in row-major order.
  double mean_a;
  double mean_b;
  double spread_a;
  double spread_b;
  double correlation;
  double rms_difference;
  double max_difference;
};

// One of the two tensors is summed as x = scale * value - shift.
struct OperandSums {
  double scale = 1;  // A power of two.
  // One of the values, scaled. Cancellation then costs no more bits than their count has.
  double shift = 0;
  double shifted = 0;
  double squares = 0;
  double largest = 0;  // Of the values' own magnitudes.
};

struct PairSums {
  OperandSums a, b;
  OperandSums gap;  // Of a - b, with no shift.
  double products = 0;
  int64_t finite = 0;
  int64_t mismatched = 0;
};

// Whether the squares of such magnitudes, and of any gap between them, are normal numbers.
HX_HOST_DEVICE bool needs_no_scale(double largest) {
  return largest == 0 || (largest >= 0x1p-400 && largest <= 0x1p400);
}

// Only float64 values can fail this.
HX_HOST_DEVICE bool needs_no_scale(const PairSums& sums) {
  return needs_no_scale(sums.a.largest) && needs_no_scale(sums.b.largest) &&
         needs_no_scale(sums.gap.largest);
}

// Empty sums, to sum the same values again in range. `sums` had no scale.
HX_HOST_DEVICE PairSums with_scales(const PairSums& sums) {
  const auto scaled = [](const OperandSums& of) {
    const double scale = needs_no_scale(of.largest) ? 1 : of.largest > 1 ? 0x1p-600 : 0x1p600;
    return OperandSums{scale, of.shift * scale};
  };
  return {scaled(sums.a), scaled(sums.b), scaled(sums.gap)};
}

HX_HOST_DEVICE Difference difference_of(const PairSums& sums, int64_t max_index) {
  if (sums.finite == 0) return {0, sums.mismatched, 0, 0, 0, 0, 0, 0, 0, 0};
  const double each = 1 / static_cast<double>(sums.finite);
  const double offset_a = sums.a.shifted * each, offset_b = sums.b.shifted * each;
  const double spread_a = sqrt(greater(sums.a.squares * each - offset_a * offset_a, 0.0));
  const double spread_b = sqrt(greater(sums.b.squares * each - offset_b * offset_b, 0.0));
  const double covariance = sums.products * each - offset_a * offset_b;
  return {sums.finite,
          sums.mismatched,
          max_index,
          (sums.a.shift + offset_a) / sums.a.scale,
          (sums.b.shift + offset_b) / sums.b.scale,
          spread_a / sums.a.scale,
          spread_b / sums.b.scale,
          spread_a > 0 && spread_b > 0 ? covariance / spread_a / spread_b : 0,
          sqrt(sums.gap.squares * each) / sums.gap.scale,
          sums.gap.largest};
}

HX_HOST_DEVICE Difference merged(const Difference& x, const Difference& y) {
  Difference both = x.finite ? x : y;
  both.finite = x.finite + y.finite;
  both.mismatched = x.mismatched + y.mismatched;
  if (x.finite == 0 || y.finite == 0) return both;

  const auto pooled = [&](double mean_x, double spread_x, double mean_y, double spread_y) {
    return merged(Moments{x.finite, 0, 0, 0, 0, mean_x, spread_x, 0, 0, 0},
                  Moments{y.finite, 0, 0, 0, 0, mean_y, spread_y, 0, 0, 0});
  };
  const Moments a = pooled(x.mean_a, x.spread_a, y.mean_a, y.spread_a);
  const Moments b = pooled(x.mean_b, x.spread_b, y.mean_b, y.spread_b);
  both.mean_a = a.mean, both.spread_a = a.spread;
  both.mean_b = b.mean, both.spread_b = b.spread;
  both.rms_difference = pooled(0, x.rms_difference, 0, y.rms_difference).spread;

  // In units of the pooled spreads, in which no product overflows.
  const auto product = [&](double of_a, double of_b) {
    return a.spread > 0 && b.spread > 0 ? (of_a / a.spread) * (of_b / b.spread) : 0;
  };
  const double share_x = static_cast<double>(x.finite) / static_cast<double>(both.finite);
  const double share_y = static_cast<double>(y.finite) / static_cast<double>(both.finite);
  const double between = product(0.5 * y.mean_a - 0.5 * x.mean_a, 0.5 * y.mean_b - 0.5 * x.mean_b);
  both.correlation = share_x * x.correlation * product(x.spread_a, x.spread_b) +
                     share_y * y.correlation * product(y.spread_a, y.spread_b) +
                     4 * share_x * share_y * between;

  if (y.max_difference > x.max_difference ||
      (y.max_difference == x.max_difference && y.max_index < x.max_index)) {
    both.max_difference = y.max_difference;
    both.max_index = y.max_index;
  }
  return both;
}

}  // namespace hx
