// Moments in the precision of the data. Most GPUs run float64 at 1/64 of the speed of float32, so
// only whole blocks' results are turned into the float64 record of core/moments.h.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/moments.h"
#include "cuda/platform.cuh"

namespace hx::cuda {

template <class Real>
struct Format {
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  static constexpr int kMantissaBits = sizeof(Real) == 4 ? 23 : 52;
  static constexpr int kBias = sizeof(Real) == 4 ? 127 : 1023;

  // Limited so that both the power of two and its inverse are normal numbers.
  static __device__ int exponent(Real value) {
    const int biased = static_cast<int>(bit_cast<Bits>(value) >> kMantissaBits);
    return clamped(biased - kBias, 1 - kBias, kBias - 1);
  }

  // 0 where it would be subnormal.
  static __device__ Real power_of_two(int exponent) {
    return bit_cast<Real>(static_cast<Bits>(greater(exponent + kBias, 0)) << kMantissaBits);
  }
};

// The sums are in units of 2^exponent(), in which the largest magnitude is near 1. So no square
// overflows, none that matters underflows, and extreme data need no path of their own.
template <class Real>
struct Summary {
  int finite = 0, zeros = 0, nan = 0, posinf = 0, neginf = 0;
  Real min = INFINITY, max = -INFINITY;
  // The mean is their sum. One number would round away a spread of a few ulps.
  Real centre = 0, offset = 0;
  Real squares = 0;  // Of the distances from the mean.
  Real l1 = 0;

  __device__ int exponent() const { return Format<Real>::exponent(fmax(-min, max)); }

  __device__ void change_unit(int from, int to) {
    const Real ratio = Format<Real>::power_of_two(from - to);
    centre *= ratio;
    offset *= ratio;
    squares *= ratio * ratio;
    l1 *= ratio;
  }

  // Chan's pairwise update.
  __device__ __forceinline__ void add(Summary other) {
    const int ours = exponent(), theirs = other.exponent();
    change_unit(ours, greater(ours, theirs));
    other.change_unit(theirs, greater(ours, theirs));

    // Stepping from the larger part keeps a lone outlier's rounding error out of the mean.
    const bool from_ours = finite >= other.finite;
    const Real gap = (other.centre - centre) + (other.offset - offset);
    const Real share = static_cast<Real>(lesser(finite, other.finite)) /
                       static_cast<Real>(greater(finite + other.finite, 1));
    const Real start = from_ours ? centre : other.centre;
    const Real step = from_ours ? fma(share, gap, offset) : fma(-share, gap, other.offset);
    centre = start + step;
    offset = step - (centre - start);
    squares += fma(gap * gap, share * greater(finite, other.finite), other.squares);
    l1 += other.l1;
    min = fmin(min, other.min);
    max = fmax(max, other.max);
    finite += other.finite;
    zeros += other.zeros;
    nan += other.nan;
    posinf += other.posinf;
    neginf += other.neginf;
  }

  __device__ Moments moments() const {
    if (finite == 0) return {0, 0, nan, posinf, neginf, 0, 0, 0, 0, 0};
    const double unit = Format<Real>::power_of_two(exponent());
    const double mean = clamped<double>((static_cast<double>(centre) + offset) * unit, min, max);
    const double spread = sqrt(squares / finite) * unit;
    return {finite, zeros, nan, posinf, neginf, mean, spread, l1 * unit, min, max};
  }
};

// Two passes over registers. With `kGaps`, NaN marks a place that holds no value. Without, a value
// that is not finite makes `l1` not finite.
template <bool kGaps, class Real, int kCount>
__device__ __forceinline__ Summary<Real> summarise_finite(const Real (&values)[kCount],
                                                          int finite) {
  // Independent sums hide the latency of an addition, and round less.
  constexpr int kChains = 4;
  const auto total = [](const auto& sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
  Summary<Real> batch;
  batch.finite = finite;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    batch.min = fmin(batch.min, fmin(values[i], values[i + 1]));
    batch.max = fmax(batch.max, fmax(values[i], values[i + 1]));
  }

  const Real scale = Format<Real>::power_of_two(-batch.exponent());
  Real sums[kChains] = {}, magnitudes[kChains] = {};
  float zeros[kChains] = {};  // Integer units are the scarcer ones.
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Real value = kGaps && values[i] != values[i] ? 0 : values[i];
    sums[i % kChains] = fma(value, scale, sums[i % kChains]);
    magnitudes[i % kChains] = fma(fabs(value), scale, magnitudes[i % kChains]);
    zeros[i % kChains] += static_cast<float>(values[i] == 0);
  }
  batch.zeros = static_cast<int>(total(zeros));
  const Real each = Real{1} / finite;
  batch.l1 = total(magnitudes);
  batch.centre = fmin(fmax(total(sums) * each, batch.min * scale), batch.max * scale);

  Real distances[kChains] = {}, squares[kChains] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    Real distance = fma(values[i], scale, -batch.centre);
    if (kGaps && values[i] != values[i]) distance = 0;
    distances[i % kChains] += distance;
    squares[i % kChains] = fma(distance, distance, squares[i % kChains]);
  }
  batch.offset = total(distances) * each;
  batch.squares = fmax(fma(-batch.offset, total(distances), total(squares)), Real{0});
  return batch;
}

// `present` places hold values, and the others NaN. Afterwards all but the finite values are 0.
template <class Real, int kCount>
__device__ __forceinline__ Summary<Real> summarise(Real (&values)[kCount], int present) {
  const Real infinity = INFINITY;
  if (present == kCount) {
    const Summary<Real> batch = summarise_finite<false>(values, kCount);
    if (batch.l1 < infinity) return batch;
  }
  int finite = 0, posinf = 0, neginf = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    posinf += values[i] == infinity;
    neginf += values[i] == -infinity;
    // Adds 0 to a finite value, and NaN to any other.
    values[i] = fma(values[i], Real{0}, values[i]);
    finite += values[i] == values[i];
  }
  Summary<Real> batch = finite ? summarise_finite<true>(values, finite) : Summary<Real>{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = values[i] == values[i] ? values[i] : 0;
  batch.nan = present - finite - posinf - neginf;
  batch.posinf = posinf;
  batch.neginf = neginf;
  return batch;
}

}  // namespace hx::cuda
