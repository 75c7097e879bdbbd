// Turns runs of elements into moments and counts, one block at a time.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>

#include "core/moments.h"
#include "cpu/sweep.h"
#include "cpu/tally.h"

namespace hx::cpu {

// Right for any values, at several times the cost of a sweep. Overwrites `values`.
Moments careful_moments(double* values, int count, Tally& tally);

template <class T>
class Scanner {
 public:
  Scanner(const Sweeps<T>& sweeps, Tally& tally) : sweeps_(sweeps), tally_(tally) {}

  // Whole contiguous blocks are read in place. Anything else is packed into blocks first.
  template <class Source>
  void add_run(const Source* run, int64_t count, int64_t stride) {
    for (int64_t done = 0; done < count;) {
      const Source* from = run + done * stride;
      const int taken = static_cast<int>(lesser<int64_t>(count - done, kBlockElements - staged_));
      done += taken;
      if constexpr (std::is_same_v<Source, T>) {
        if (stride == 1 && taken == kBlockElements) {
          add_block(from, taken);
          continue;
        }
      }
      stage(from, taken, stride);
      if (staged_ == kBlockElements) add_block(stage_, std::exchange(staged_, 0));
    }
  }

  // The moments of the runs added since the last call.
  Moments finish() {
    const int tail = staged_ % kSweepStep;
    const int body = std::exchange(staged_, 0) - tail;
    if (body) add_block(stage_, body);
    if (tail) add_carefully(stage_ + body, tail);
    shift_ = 0;
    return std::exchange(moments_, Moments{});
  }

 private:
  using Real = RealFor<T>;

  // Summing around a shift loses precision by the ratio of the squares' sum to the variance's.
  static constexpr double kMaxCancellation = 4;
  static constexpr int kMaxShifts = 3;
  // Below this, squares that underflowed could matter.
  static constexpr double kMinSquares = std::numeric_limits<Real>::min() * 0x1p24;

  template <class Source>
  void stage(const Source* from, int count, int64_t stride) {
    T* const to = stage_ + staged_;
    staged_ += count;
    if (stride != 1) {
      for (int i = 0; i < count; ++i) to[i] = static_cast<T>(from[i * stride]);
    } else if constexpr (std::is_same_v<Source, T>) {
      std::memcpy(to, from, count * sizeof(T));
    } else {
      for (int i = 0; i < count; ++i) to[i] = static_cast<T>(from[i]);
    }
  }

  void add_block(const T* values, int count) {
    const Histogram& histogram = tally_.histogram();
    const bool keyed = histogram.kind == Histogram::Kind::kLog;
    const KeyPipeline pipeline = tally_.pipeline(count);
    const Sums sums = sweeps_.moments(values, count, shift_, keyed ? &pipeline : nullptr);
    const std::optional<Moments> block = trusted_moments(values, count, sums);
    if (!block) return add_carefully(values, count);

    moments_ = merged(moments_, *block);
    if (sums.min == sums.max) {
      tally_.add(sums.min, count);
    } else if (keyed) {
      tally_.keep_keys(count);
    } else if (histogram.kind == Histogram::Kind::kLinear) {
      int32_t indices[kBlockElements];
      sweeps_.linear_bins(values, count, histogram.linear, indices);
      tally_.add_linear(indices, count);
    }
    tally_.announce(count, sums.min, sums.max);
  }

  // A block's own sums show whether it held NaN, Inf or extreme magnitudes, so ordinary blocks pay
  // nothing for the check. A poor shift is moved to the block's mean, and kept for the next block.
  std::optional<Moments> trusted_moments(const T* values, int count, Sums sums) {
    const bool keys_fit = greater(-sums.min, sums.max) < 0x1p128;
    if (!std::isfinite(sums.l1) || !keys_fit) return std::nullopt;
    Moments block{count, sums.zeros, 0, 0, 0, sums.min, 0, sums.l1, sums.min, sums.max};
    if (sums.min == sums.max) return block;

    for (int attempt = 0; attempt < kMaxShifts; ++attempt) {
      if (attempt) sums = sweeps_.moments(values, count, shift_, nullptr);
      const double offset = sums.shifted / count;
      const double variance = sums.squares / count - offset * offset;
      block.mean = clamped(shift_ + offset, block.min, block.max);
      if (sums.squares < kMinSquares) break;
      if (std::isfinite(sums.squares) && sums.squares <= kMaxCancellation * count * variance) {
        block.spread = std::sqrt(variance);
        return block;
      }
      if (shift_ == static_cast<Real>(block.mean)) break;
      shift_ = static_cast<Real>(block.mean);
    }
    return std::nullopt;
  }

  void add_carefully(const T* values, int count) {
    double widened[kBlockElements];
    for (int i = 0; i < count; ++i) widened[i] = static_cast<Real>(values[i]);
    moments_ = merged(moments_, careful_moments(widened, count, tally_));
  }

  const Sweeps<T>& sweeps_;
  Tally& tally_;
  Moments moments_{};
  Real shift_ = 0;
  int staged_ = 0;
  alignas(64) T stage_[kBlockElements];
};

}  // namespace hx::cpu
