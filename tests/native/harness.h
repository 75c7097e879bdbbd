// Reads cases from standard input and writes the states to standard output, with no torch, so
// that the kernels can run under sanitizers and emulators. tests/native/harness.py is the other
// end.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <vector>

#include "core/accumulation.h"
#include "core/ring.h"
#include "core/view.h"

namespace harness {

// Each array has an allocation of its exact size, so that ASan sees a step outside it.
template <class T>
std::vector<T> read_array() {
  int64_t bytes;
  if (std::fread(&bytes, sizeof(bytes), 1, stdin) != 1) std::exit(0);
  std::vector<T> values(bytes / sizeof(T));
  if (bytes && std::fread(values.data(), bytes, 1, stdin) != 1) std::abort();
  return values;
}

template <class T>
T read_value() {
  return read_array<T>().at(0);
}

template <class T>
void write_array(const std::vector<T>& values) {
  const int64_t bytes = values.size() * sizeof(T);
  std::fwrite(&bytes, sizeof(bytes), 1, stdout);
  if (bytes) std::fwrite(values.data(), bytes, 1, stdout);
}

struct Tensor {
  hx::DType dtype = static_cast<hx::DType>(read_value<int64_t>());
  std::vector<int64_t> sizes = read_array<int64_t>();
  std::vector<int64_t> strides = read_array<int64_t>();
  int64_t offset_bytes = read_value<int64_t>();
  std::vector<char> memory = read_array<char>();

  hx::Layout layout() const {
    return {memory.data() + offset_bytes, dtype, static_cast<int64_t>(sizes.size()), sizes.data(),
            strides.data()};
  }
};

struct Binning {
  int64_t counters = read_value<int64_t>();
  std::vector<double> range = read_array<double>();

  hx::Histogram histogram(int64_t* memory) const {
    using Kind = hx::Histogram::Kind;
    if (counters == 0) return {Kind::kNone, nullptr, {}};
    if (range.empty()) return {Kind::kLog, memory, {}};
    return {Kind::kLinear, memory, {static_cast<int>(counters - 2), range[0], range[1]}};
  }
};

template <class Kernel>
void serve_accumulate(const Kernel& kernel) {
  const Tensor input;
  const Binning binning;
  const int64_t channel_dim = read_value<int64_t>();
  const auto mask = read_value<int64_t>() ? std::make_optional<Tensor>() : std::nullopt;
  const hx::Layout kept = mask ? mask->layout() : hx::Layout{};
  std::vector<hx::Moments> moments(1), channels(channel_dim < 0 ? 0 : input.sizes[channel_dim]);
  std::vector<int64_t> counters(binning.counters);
  hx::Accumulation into{};
  into.moments = moments.data();
  into.histogram = binning.histogram(counters.data());
  into.channels = channels.empty() ? nullptr : channels.data();
  kernel(hx::view_in_memory_order(input.layout(), mask ? &kept : nullptr, channel_dim), into);
  write_array(moments);
  write_array(counters);
  write_array(channels);
}

// Writes to the last of two slots, and answers with both.
template <class Kernel>
void serve_store(const Kernel& kernel) {
  const Tensor input;
  const auto dtype = static_cast<hx::DType>(read_value<int64_t>());
  const hx::View view = hx::view_in_index_order(input.layout());
  std::vector<char> slots(2 * view.numel * read_value<int64_t>());
  hx::Cursor cursor{};
  kernel(view, hx::RingWrite{slots.data(), dtype, 2, view.numel, &cursor, 1});
  write_array(slots);
}

// Answers cases until the input ends.
template <class Accumulate, class Store>
[[noreturn]] void serve(const Accumulate& accumulate, const Store& store) {
  while (true) read_value<int64_t>() ? serve_store(store) : serve_accumulate(accumulate);
}

}  // namespace harness
