#include "cpu/thread_histogram.h"

#include <cmath>
#include <utility>
#include <vector>

#include "cpu/state_lock.h"

namespace hx::cpu {
namespace {

static_assert(kTables == 2);

// Every flush leaves the tables at zero, so a call never pays for clearing them.
uint32_t* thread_tables(int table_stride) {
  thread_local std::vector<uint32_t> tables;
  const size_t needed = static_cast<size_t>(kTables) * table_stride;
  if (tables.size() < needed) tables.resize(needed);
  return tables.data();
}

}  // namespace

ThreadHistogram::ThreadHistogram(const Histogram& histogram, int64_t repeats)
    : histogram_(histogram), repeats_(repeats) {
  if (histogram.kind == Histogram::Kind::kNone) return;
  if (histogram.kind == Histogram::Kind::kLinear) table_stride_ = histogram.linear.count + 2;
  tables_ = thread_tables(table_stride_);
}

void ThreadHistogram::note(int64_t count, double min, double max) {
  min_ = pending_ ? lesser(min_, min) : min;
  max_ = pending_ ? greater(max_, max) : max;
  pending_ += count;
  if (pending_ > INT32_MAX) flush();
}

void ThreadHistogram::add_constant(double value, int times) {
  const bool log = histogram_.kind == Histogram::Kind::kLog;
  tables_[log ? key_of(value) : histogram_.linear.bin(value)] += times;
  note(times, value, value);
}

void ThreadHistogram::add_linear(const int32_t* indices, int count, const Sums& sums) {
  uint32_t* const second = tables_ + table_stride_;
#pragma GCC unroll 4
  for (int i = 0; i < count; i += kTables) {
    ++tables_[indices[i]];
    ++second[indices[i + 1]];
  }
  false_zeros_ += sums.nonfinite;
  const double zero = sums.nonfinite ? 0 : sums.min;
  note(count, lesser(sums.min, zero), greater(sums.max, zero));
}

void ThreadHistogram::add_keys(int count, const Sums& sums, int common_key) {
  waiting_keys_ += count;
  if (sums.common) tables_[common_key] += sums.common;
  false_zeros_ += sums.nonfinite + sums.common;
  note(count + sums.common, sums.min, sums.max);
}

void ThreadHistogram::count_waiting_keys() {
  const int count = std::exchange(waiting_keys_, 0);
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) ++tables_[keys_[i]];
}

void ThreadHistogram::flush() {
  const bool log = histogram_.kind == Histogram::Kind::kLog;
  const bool few = pending_ == waiting_keys_ && pending_ <= kFewKeys;
  if (!few) count_waiting_keys();
  const auto lock = lock_state(histogram_.counters);
  few ? flush_few_keys() : log ? flush_log() : flush_linear();
  if (false_zeros_) {
    histogram_.counters[log ? kCentreBin : histogram_.linear.bin(0)] -= false_zeros_ * repeats_;
  }
  pending_ = false_zeros_ = 0;
}

void ThreadHistogram::flush_few_keys() {
  const int count = std::exchange(waiting_keys_, 0);
  for (int i = 0; i < count; ++i) {
    keys_[i] = log_bin(keys_[i] < kTableStride ? keys_[i] : keys_[i] - kTableStride);
  }
  // Zeros are set aside, since each would wait for the one before.
  int others = 0;
  for (int i = 0; i < count; ++i) {
    const uint16_t bin = keys_[others] = keys_[i];
    others += bin != kCentreBin;
  }
  int64_t* const counters = histogram_.counters;
  const int64_t repeats = repeats_;
  for (int i = 0; i < others; ++i) counters[keys_[i]] += repeats;
  if (others < count) counters[kCentreBin] += (count - others) * repeats;
}

// Walks down from the largest magnitude, and stops once every value is found.
void ThreadHistogram::flush_log() {
  int64_t left = pending_ - flush_octave(0) - flush_octave(kKeySign);
  int key = key_of(greater(std::fabs(min_), std::fabs(max_))) / kKeysPerOctave * kKeysPerOctave;
  for (; left > 0 && key > 0; key -= kKeysPerOctave) {
    if (max_ > 0) left -= flush_octave(key);
    if (min_ < 0) left -= flush_octave(kKeySign + key);
  }
}

int64_t ThreadHistogram::flush_octave(int first_key) {
  uint32_t* const first = tables_ + first_key;
  uint32_t* const second = first + kTableStride;
  uint32_t counts[kKeysPerOctave];
  uint32_t total = 0;
  for (int i = 0; i < kKeysPerOctave; ++i) {
    counts[i] = first[i] + second[i];
    total += counts[i];
  }
  if (total == 0) return 0;
  for (int i = 0; i < kKeysPerOctave; ++i) first[i] = second[i] = 0;

  const int first_bin = log_bin(first_key);
  const int direction = log_bin(first_key + 1) - first_bin;
  int64_t* const counters = histogram_.counters + first_bin;
  // The first three cases vectorise.
  if (direction == 0) {
    *counters += total * repeats_;
  } else if (repeats_ == 1 && direction > 0) {
    for (int i = 0; i < kKeysPerOctave; ++i) counters[i] += counts[i];
  } else if (repeats_ == 1) {
    for (int i = 0; i < kKeysPerOctave; ++i) counters[-i] += counts[i];
  } else {
    for (int i = 0; i < kKeysPerOctave; ++i) counters[i * direction] += counts[i] * repeats_;
  }
  return total;
}

void ThreadHistogram::flush_linear() {
  const int last = histogram_.linear.bin(max_);
  for (int bin = histogram_.linear.bin(min_); bin <= last; ++bin) {
    histogram_.counters[bin] += repeats_ * (std::exchange(tables_[bin], 0) +
                                            std::exchange(tables_[table_stride_ + bin], 0));
  }
}

}  // namespace hx::cpu
