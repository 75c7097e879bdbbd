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

void ThreadHistogram::note_range(int count, double min, double max) {
  if (!tables_ || count == 0) return;
  min_ = pending_ ? lesser(min_, min) : min;
  max_ = pending_ ? greater(max_, max) : max;
  pending_ += count;
  if (pending_ > INT32_MAX) flush();
}

void ThreadHistogram::add_linear(const int32_t* indices, int count) {
  uint32_t* const second = tables_ + table_stride_;
#pragma GCC unroll 4
  for (int i = 0; i < count; i += kTables) {
    ++tables_[indices[i]];
    ++second[indices[i + 1]];
  }
}

KeyPipeline ThreadHistogram::pipeline(int count) {
  if (waiting_keys_ != count) count_waiting_keys();
  return {keys_, tables_, std::exchange(waiting_keys_, 0) != 0};
}

void ThreadHistogram::count_waiting_keys() {
  const int count = std::exchange(waiting_keys_, 0);
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) ++tables_[keys_[i]];
}

void ThreadHistogram::flush() {
  if (pending_ == 0) return;
  count_waiting_keys();
  const auto lock = lock_state(histogram_.counters);
  histogram_.kind == Histogram::Kind::kLog ? flush_log() : flush_linear();
  pending_ = 0;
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
