// One thread's private 32-bit counters, which it adds to a histogram's 64-bit totals when done.
#pragma once

#include <cstdint>
#include <utility>

#include "core/binning.h"
#include "cpu/sweep.h"

namespace hx::cpu {

class ThreadHistogram {
 public:
  ThreadHistogram(const Histogram& histogram, int64_t repeats);
  ThreadHistogram(const ThreadHistogram&) = delete;
  ThreadHistogram& operator=(const ThreadHistogram&) = delete;
  ~ThreadHistogram() {
    if (pending_) flush();
  }

  const Histogram& histogram() const { return histogram_; }

  void add_constant(double value, int times);
  void add_linear(const int32_t* indices, int count, const Sums& sums);

  // For a sweep of `count` elements. Its keys are dropped unless add_keys() follows.
  KeyPipeline pipeline(int count) {
    if (histogram_.kind != Histogram::Kind::kLog) return {nullptr, nullptr};
    if (waiting_keys_ + count <= kFewKeys) return {keys_ + waiting_keys_, nullptr};
    if (waiting_keys_ != count) count_waiting_keys();
    return {keys_, std::exchange(waiting_keys_, 0) ? tables_ : nullptr};
  }
  void add_keys(int count, const Sums& sums, int common_key);

 private:
  // So few are added straight to the totals, which is quicker than a search through the tables.
  static constexpr int kFewKeys = 320;

  // Every counted value is noted once, with bounds on it, so that a flush knows where to look.
  void note(int64_t count, double min, double max);
  void count_waiting_keys();
  void flush();
  void flush_few_keys();
  void flush_log();
  void flush_linear();
  int64_t flush_octave(int first_key);

  const Histogram& histogram_;
  const int64_t repeats_;
  uint32_t* tables_ = nullptr;
  int table_stride_ = kTableStride;
  int waiting_keys_ = 0;
  int64_t pending_ = 0;
  int64_t false_zeros_ = 0;  // Counted as zeros, in place of something else.
  double min_ = 0;
  double max_ = 0;
  alignas(64) uint16_t keys_[kBlockElements];
};

}  // namespace hx::cpu
