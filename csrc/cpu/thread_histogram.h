// One thread's private 32-bit counters, which it adds to a histogram's 64-bit totals when done.
#pragma once

#include <cstdint>

#include "core/binning.h"
#include "cpu/sweep.h"

namespace hx::cpu {

class ThreadHistogram {
 public:
  ThreadHistogram(const Histogram& histogram, int64_t repeats);
  ThreadHistogram(const ThreadHistogram&) = delete;
  ThreadHistogram& operator=(const ThreadHistogram&) = delete;
  ~ThreadHistogram() { flush(); }

  const Histogram& histogram() const { return histogram_; }

  // Every value must be noted once, with bounds on it, so that a flush knows where to look.
  void note_range(int count, double min, double max);

  void add(double value, uint32_t times = 1) {
    if (histogram_.kind == Histogram::Kind::kLog) tables_[key_of(value)] += times;
    if (histogram_.kind == Histogram::Kind::kLinear) tables_[histogram_.linear.bin(value)] += times;
  }

  void add_linear(const int32_t* indices, int count);

  // For a sweep of `count` elements. Its keys are dropped unless keep_keys() follows.
  KeyPipeline pipeline(int count);
  void keep_keys(int count) { waiting_keys_ = count; }

 private:
  void count_waiting_keys();
  void flush();
  void flush_log();
  void flush_linear();
  int64_t flush_octave(int first_key);

  const Histogram& histogram_;
  const int64_t repeats_;
  uint32_t* tables_ = nullptr;
  int table_stride_ = kTableStride;
  int waiting_keys_ = 0;
  int64_t pending_ = 0;
  double min_ = 0;
  double max_ = 0;
  alignas(64) uint16_t keys_[kBlockElements];
};

}  // namespace hx::cpu
