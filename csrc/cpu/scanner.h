// Turns runs of elements into moments and counts, one block at a time.
#pragma once

#include <cstring>
#include <optional>
#include <utility>

#include "core/moments.h"
#include "core/view.h"
#include "cpu/estimate.h"
#include "cpu/sweep.h"
#include "cpu/thread_histogram.h"

namespace hx::cpu {

// Right for any values, at several times the cost of a sweep. Overwrites `values`.
Moments careful_moments(double* values, int count, ThreadHistogram& counts);

template <class T>
class Scanner {
 public:
  // Each value is multiplied by `factor`, which must be 1 unless T is float or double.
  Scanner(const Sweeps<T>& sweeps, ThreadHistogram& counts, float factor = 1)
      : sweeps_(sweeps), counts_(counts), factor_(factor) {}

  // Long contiguous runs are read in place. Anything else is packed into blocks first.
  template <class Source>
  void add_run(const Source* run, int64_t count, int64_t stride) {
    if constexpr (std::is_same_v<Source, T>) {
      while (stride == 1 && factor_ == 1 && count >= kMinReadInPlace) {
        const int taken = lesser<int64_t>(count, kBlockElements) / kSweepStep * kSweepStep;
        add_block(run, taken);
        run += taken;
        count -= taken;
      }
    }
    stage_in_pieces(count, [&](int64_t done, int taken, T* to) {
      copy(run + done * stride, taken, stride, to);
      return taken;
    });
  }

  // For a mask that changes along the run.
  template <class Source>
  void add_masked_run(const Source* run, int64_t count, Axis axis, const uint8_t* mask) {
    stage_in_pieces(count, [&](int64_t done, int taken, T* to) {
      int kept = 0;
      for (int64_t i = done; i < done + taken; ++i) {
        to[kept] = static_cast<T>(run[i * axis.stride]);
        kept += mask[i * axis.mask_stride] != 0;
      }
      return kept;
    });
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

  static constexpr int kMinReadInPlace = 512;
  static constexpr int kMaxShifts = 3;

  // `fill(done, taken, to)` stages some of the next `taken` elements, and returns how many.
  template <class Fill>
  void stage_in_pieces(int64_t count, const Fill& fill) {
    for (int64_t done = 0; done < count;) {
      const int taken = static_cast<int>(lesser<int64_t>(count - done, kBlockElements - staged_));
      T* const to = stage_ + staged_;
      const int kept = fill(done, taken, to);
      if constexpr (std::is_floating_point_v<T>) {
        for (int i = 0; factor_ != 1 && i < kept; ++i) to[i] *= factor_;
      }
      done += taken;
      staged_ += kept;
      if (staged_ == kBlockElements) add_block(stage_, std::exchange(staged_, 0));
    }
  }

  template <class Source>
  static void copy(const Source* from, int count, int64_t stride, T* to) {
    if (stride != 1) {
      for (int i = 0; i < count; ++i) to[i] = static_cast<T>(from[i * stride]);
    } else if constexpr (std::is_same_v<Source, T>) {
      std::memcpy(to, from, count * sizeof(T));
    } else {
      for (int i = 0; i < count; ++i) to[i] = static_cast<T>(from[i]);
    }
  }

  void add_block(const T* values, int count) {
    const Histogram& histogram = counts_.histogram();
    const bool keyed = histogram.kind == Histogram::Kind::kLog;
    const KeyPipeline pipeline = counts_.pipeline(count);
    const Sums sums = sweeps_.moments(values, count, shift_, keyed ? &pipeline : nullptr);
    const std::optional<Moments> block = trusted_moments(values, count, sums);
    if (!block) return add_carefully(values, count);

    moments_ = merged(moments_, *block);
    if (sums.min == sums.max) {
      counts_.add(sums.min, count);
    } else if (keyed) {
      counts_.keep_keys(count);
    } else if (histogram.kind == Histogram::Kind::kLinear) {
      int32_t indices[kBlockElements];
      sweeps_.linear_bins(values, count, histogram.linear, indices);
      counts_.add_linear(indices, count);
    }
    counts_.note_range(count, sums.min, sums.max);
  }

  // A poor shift is moved to the block's mean, and kept for the next block.
  std::optional<Moments> trusted_moments(const T* values, int count, Sums sums) {
    for (int attempt = 1;; ++attempt) {
      const auto [verdict, moments] = estimate(sums, count, shift_);
      if (verdict == Estimate::Verdict::kTrusted) return moments;
      const bool stuck = attempt == kMaxShifts || shift_ == static_cast<Real>(moments.mean);
      if (verdict == Estimate::Verdict::kOutOfRange || stuck) return std::nullopt;
      shift_ = static_cast<Real>(moments.mean);
      sums = sweeps_.moments(values, count, shift_, nullptr);
    }
  }

  void add_carefully(const T* values, int count) {
    double widened[kBlockElements];
    for (int i = 0; i < count; ++i) widened[i] = static_cast<Real>(values[i]);
    moments_ = merged(moments_, careful_moments(widened, count, counts_));
  }

  const Sweeps<T>& sweeps_;
  ThreadHistogram& counts_;
  const float factor_;
  Moments moments_{};
  Real shift_ = 0;
  int staged_ = 0;
  alignas(64) T stage_[kBlockElements];
};

}  // namespace hx::cpu
