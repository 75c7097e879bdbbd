// Turns a sweep's sums into moments, and says whether they can be trusted.
#pragma once

#include <cmath>
#include <limits>

#include "core/moments.h"
#include "cpu/sweep.h"

namespace hx::cpu {

struct Estimate {
  enum class Verdict { kTrusted, kPoorShift, kOutOfRange };

  Verdict verdict;
  Moments moments;  // After a poor shift, its mean is a better one.
};

// The sums themselves show whether they met NaN, Inf or extreme magnitudes, so ordinary data pay
// nothing for the check.
template <class Real>
Estimate estimate(const Sums& sums, int64_t count, Real shift) {
  // Summing around a shift loses precision by the ratio of the squares' sum to the variance's.
  constexpr double kMaxCancellation = 4;
  // Below this, squares that underflowed could matter.
  constexpr double kMinSquares = std::numeric_limits<Real>::min() * 0x1p24;
  using Verdict = Estimate::Verdict;

  Moments moments{count, sums.zeros, 0, 0, 0, sums.min, 0, sums.l1, sums.min, sums.max};
  const bool keys_fit = greater(-sums.min, sums.max) < 0x1p128;
  if (!std::isfinite(sums.l1) || !keys_fit) return {Verdict::kOutOfRange, moments};
  if (sums.min == sums.max) return {Verdict::kTrusted, moments};
  if (sums.squares < kMinSquares) return {Verdict::kOutOfRange, moments};

  const double offset = sums.shifted / count;
  const double variance = sums.squares / count - offset * offset;
  moments.mean = clamped(shift + offset, sums.min, sums.max);
  if (!std::isfinite(sums.squares) || !(sums.squares <= kMaxCancellation * count * variance)) {
    return {Verdict::kPoorShift, moments};
  }
  moments.spread = std::sqrt(variance);
  return {Verdict::kTrusted, moments};
}

}  // namespace hx::cpu
