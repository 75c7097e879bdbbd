// Turns runs of elements into moments and counts, one block at a time.
#pragma once

#include <cstring>
#include <utility>

#include "core/moments.h"
#include "core/view.h"
#include "cpu/estimate.h"
#include "cpu/sweep.h"
#include "cpu/thread_histogram.h"

namespace hx::cpu {

template <class T>
class Scanner {
 public:
  // Each value is multiplied by `factor`, which must be 1 unless T is float or double.
  Scanner(const InstructionSet& isa, ThreadHistogram& counts, float factor = 1)
      : isa_(isa), counts_(counts), factor_(factor) {}

  // Long contiguous runs are read in place. Anything else is packed into blocks first.
  template <class Source>
  void add_run(const Source* run, int64_t count, int64_t stride) {
    if constexpr (std::is_same_v<Source, T>) {
      while (stride == 1 && factor_ == 1 && count >= kMinReadInPlace) {
        const int taken = lesser<int64_t>(count, kBlockElements) / kSweepStep * kSweepStep;
        add_block(run, taken, settings_);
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
    if (body) add_block(stage_, body, settings_);
    if (tail) add_tail(stage_ + body, tail);
    settings_ = {};
    return std::exchange(moments_, Moments{});
  }

 private:
  using Real = RealFor<T>;

  static constexpr int kMinReadInPlace = 512;
  // One sweep finds NaN, one the scale and one the mean, which one more refines. The number nearest
  // to the mean is always a good enough shift.
  static constexpr int kMaxSweeps = 8;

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
      if (staged_ == kBlockElements) add_block(stage_, std::exchange(staged_, 0), settings_);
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

  // `settings` are adapted until they suit the block, and are left so for the next.
  template <class Element>
  void add_block(const Element* values, int count, SweepSettings<RealFor<Element>>& settings) {
    const Sweeps<Element>& sweeps = isa_;
    for (int attempt = 1;; ++attempt) {
      const Sums sums = sweeps.moments(values, count, settings, counts_.pipeline(count));
      const Estimate found = estimate(sums, count, settings.scale, settings.shift);
      const int common_key = settings.common_key;
      settings = adapted(settings, sums, found);
      if (!found.trusted && attempt < kMaxSweeps) continue;

      moments_ = merged(moments_, found.moments);
      const Histogram& histogram = counts_.histogram();
      if (histogram.kind == Histogram::Kind::kNone || found.moments.finite == 0) return;
      if (sums.min == sums.max) return counts_.add_constant(sums.min, found.moments.finite);
      if (histogram.kind == Histogram::Kind::kLog) return counts_.add_keys(count, sums, common_key);
      int32_t indices[kBlockElements];
      sweeps.linear_bins(values, count, histogram.linear, indices);
      return counts_.add_linear(indices, count, sums);
    }
  }

  // Padded with NaN to the size of a sweep. In double, since for few values that costs no more.
  void add_tail(const T* values, int count) {
    alignas(64) double padded[kSweepStep];
    for (double& each : padded) each = std::numeric_limits<double>::quiet_NaN();
    for (int i = 0; i < count; ++i) padded[i] = static_cast<Real>(values[i]);
    SweepSettings<double> settings;
    settings.filter = true;
    add_block(padded, kSweepStep, settings);
    moments_.nan -= kSweepStep - count;
  }

  const InstructionSet& isa_;
  ThreadHistogram& counts_;
  const float factor_;
  Moments moments_{};
  SweepSettings<Real> settings_;
  int staged_ = 0;
  alignas(64) T stage_[kBlockElements];
};

}  // namespace hx::cpu
