// Reads cases from standard input and writes the states to standard output, with no torch, so
// that the kernels can run under sanitizers and emulators. tests/native/harness.py is the other end.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "core/binning.h"
#include "core/moments.h"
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

  hx::View view() const {
    return hx::view_in_memory_order(memory.data() + offset_bytes, dtype, sizes.size(), sizes.data(),
                                    strides.data());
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

}  // namespace harness
