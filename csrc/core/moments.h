// The fixed-size record behind every figure, and the one way that two records combine.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.h"

namespace hx {

// All zeros is the empty record. pyhookext/kernels/moments.py mirrors this layout.
struct Moments {
  int64_t finite;
  int64_t zeros;
  int64_t nan;
  int64_t posinf;
  int64_t neginf;
  double mean;
  // The population standard deviation. Unlike a sum of squares, it fits wherever the data do.
  double spread;
  double l1;
  double min;
  double max;
};

// Chan's pairwise update, scaled so that no intermediate overflows or underflows.
HX_HOST_DEVICE Moments merged(const Moments& a, const Moments& b) {
  Moments both = a.finite ? a : b;
  both.finite = a.finite + b.finite;
  both.zeros = a.zeros + b.zeros;
  both.nan = a.nan + b.nan;
  both.posinf = a.posinf + b.posinf;
  both.neginf = a.neginf + b.neginf;
  if (a.finite == 0 || b.finite == 0) return both;

  const double each = 1 / static_cast<double>(both.finite);
  const double share_a = static_cast<double>(a.finite) * each;
  const double share_b = static_cast<double>(b.finite) * each;
  const double half_gap = 0.5 * b.mean - 0.5 * a.mean;
  both.mean = a.mean + share_b * half_gap + share_b * half_gap;

  // Powers of two, so that scaling is exact and needs no division.
  const double largest = greater(greater(a.spread, b.spread), fabs(half_gap));
  const double scale = largest > 0x1p400 ? 0x1p-600 : largest < 0x1p-400 ? 0x1p600 : 1;
  const double unit = largest > 0x1p400 ? 0x1p600 : largest < 0x1p-400 ? 0x1p-600 : 1;
  const double within_a = a.spread * scale;
  const double within_b = b.spread * scale;
  const double between = 2 * (half_gap * scale);
  both.spread = unit * sqrt(share_a * within_a * within_a + share_b * within_b * within_b +
                            share_a * share_b * between * between);
  both.l1 = a.l1 + b.l1;
  both.min = lesser(a.min, b.min);
  both.max = greater(a.max, b.max);
  return both;
}

HX_HOST_DEVICE Moments repeated(Moments moments, int64_t times) {
  moments.finite *= times;
  moments.zeros *= times;
  moments.nan *= times;
  moments.posinf *= times;
  moments.neginf *= times;
  moments.l1 *= static_cast<double>(times);
  return moments;
}

}  // namespace hx
