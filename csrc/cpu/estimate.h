// Turns a sweep's sums into moments, says whether they can be trusted, and sets up the next sweep.
#pragma once

#include <cmath>
#include <limits>

#include "core/moments.h"
#include "cpu/sweep.h"

namespace hx::cpu {

struct Estimate {
  bool trusted;
  Moments moments;  // If not, its mean is still a better shift.
};

// The sums themselves show whether they met NaN, Inf or extreme magnitudes, so ordinary data pay
// nothing for the check. `scale` and `shift` are those that the sums were made with.
template <class Real>
Estimate estimate(const Sums& sums, int64_t count, Real scale, Real shift) {
  // Summing around a shift loses precision by the ratio of the squares' sum to the variance's.
  constexpr double kMaxCancellation = 4;
  // Below this, squares that underflowed could matter.
  constexpr double kMinSquares = std::numeric_limits<Real>::min() * 0x1p24;

  const int64_t finite = count - sums.nonfinite;
  Moments moments{finite,
                  sums.zeros,
                  sums.nonfinite - sums.posinf - sums.neginf,
                  sums.posinf,
                  sums.neginf,
                  0,
                  0,
                  0,
                  0,
                  0};
  if (finite == 0) return {true, moments};
  moments.min = sums.min;
  moments.max = sums.max;
  // Only a scaled sweep makes the keys of doubles that are past the range of float32.
  const bool in_range =
      std::isfinite(sums.l1) && (scale != 1 || greater(-sums.min, sums.max) < 0x1p128);
  if (sums.min == sums.max) {
    moments.mean = sums.min;
    moments.l1 = std::fabs(sums.min) * finite;
    return {in_range, moments};
  }

  const double unit = 1.0 / scale, each = 1.0 / finite;
  const double offset = sums.shifted * each;
  const double variance = sums.squares * each - offset * offset;
  const double mean = std::isfinite(offset) ? (shift + offset) * unit : sums.min / 2 + sums.max / 2;
  moments.mean = clamped(mean, sums.min, sums.max);
  moments.spread = std::sqrt(greater(variance, 0.0)) * unit;
  moments.l1 = sums.l1 * unit;
  return {in_range && std::isfinite(sums.squares) && sums.squares >= kMinSquares &&
              sums.squares <= kMaxCancellation * finite * variance,
          moments};
}

// A power of two under which the squares of values up to `largest`, and of the gaps between them,
// are in range. It leaves them large, so that ordinary values beside a mask stay normal numbers.
template <class Real>
Real scale_for(double largest) {
  if (largest == 0 || (largest > 0x1p-20 && largest < 0x1p50)) return 1;
  constexpr int kLimit = std::numeric_limits<Real>::max_exponent - 2;
  return std::ldexp(Real{1}, clamped(40 - std::ilogb(largest), -kLimit, kLimit));
}

// The key of an additive mask's value, if the block looks as if many of its values were that.
inline int mask_key(const Moments& block) {
  const double far = -block.min > block.max ? block.min : block.max;
  const double near = -block.min > block.max ? block.max : block.min;
  const double size = std::fabs(far);
  const bool masked =
      size > 1000 && size > 64 * std::fabs(near) && block.l1 / block.finite > size / 16;
  return masked && block.finite >= kSweepStep ? key_of(far) : kNoKey;
}

// The settings that suit a block, to sweep it again or to sweep the next, which is likely similar.
template <class Real>
SweepSettings<Real> adapted(SweepSettings<Real> settings, const Sums& sums, const Estimate& found) {
  const Moments& block = found.moments;
  if (block.finite == 0) return settings;
  const double largest = greater(-block.min, block.max);
  if (!settings.filter && (std::isnan(sums.l1) || !std::isfinite(largest))) {
    settings.filter = true;
    return settings;
  }
  if (!found.trusted || settings.scale != 1) settings.scale = scale_for<Real>(largest);
  const bool centred =
      found.trusted && settings.scale == 1 && std::fabs(block.mean) <= 1.5 * block.spread;
  settings.shift = centred ? 0 : static_cast<Real>(block.mean * settings.scale);
  settings.common_key = mask_key(block);
  return settings;
}

}  // namespace hx::cpu
