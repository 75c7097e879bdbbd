// Reads cases from standard input and writes the states to standard output, with no torch, so
// that the kernels can run under sanitizers and emulators. tests/native/harness.py is the other
// end.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <thread>
#include <vector>

#include "core/accumulation.h"
#include "core/difference.h"
#include "core/paired_views.h"
#include "core/ring.h"
#include "core/site_state.h"
#include "core/view.h"

namespace harness {

constexpr int kMaxStreams = 2;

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

// An input, and the parts of a state that depend on how it is to be read.
struct Observation {
  const Tensor input;
  const Binning binning;
  const int64_t channel_dim = read_value<int64_t>();
  const std::optional<Tensor> mask =
      read_value<int64_t>() ? std::make_optional<Tensor>() : std::nullopt;
  std::vector<hx::Moments> channels =
      std::vector<hx::Moments>(channel_dim < 0 ? 0 : input.sizes[channel_dim]);
  std::vector<int64_t> counters = std::vector<int64_t>(binning.counters);

  hx::View view() const {
    const hx::Layout kept = mask ? mask->layout() : hx::Layout{};
    return hx::view_in_memory_order(input.layout(), mask ? &kept : nullptr, channel_dim);
  }

  hx::Accumulation into(hx::Moments* moments) {
    hx::Accumulation into{};
    into.moments = moments;
    into.histogram = binning.histogram(counters.data());
    into.channels = channels.empty() ? nullptr : channels.data();
    return into;
  }

  void write() const {
    write_array(counters);
    write_array(channels);
  }
};

template <class Kernels>
void serve_accumulate(const Kernels& kernels) {
  Observation observation;
  std::vector<hx::Moments> moments(1);
  kernels.accumulate(observation.view(), observation.into(moments.data()), 0);
  write_array(moments);
  observation.write();
}

// Each input adds to a site state of its own, of which the last is paused.
template <class Kernels>
void serve_many(const Kernels& kernels) {
  const std::vector<Tensor> inputs(read_value<int64_t>());
  const Binning binning;
  const std::vector<float> loss_scale = read_array<float>();
  std::vector<hx::SiteState> sites(inputs.size());
  sites.back().paused = 1;
  std::vector<std::vector<int64_t>> counters(inputs.size(), std::vector<int64_t>(binning.counters));
  std::vector<hx::Observation> observations;
  for (size_t i = 0; i < inputs.size(); ++i) {
    observations.push_back(
        {inputs[i].layout(),
         {&sites[i].running, binning.histogram(counters[i].data()), nullptr, &sites[i],
          static_cast<int64_t>(i + 1), loss_scale.empty() ? nullptr : loss_scale.data()}});
  }
  kernels.accumulate_many(observations);
  write_array(sites);
  for (const auto& each : counters) write_array(each);
}

// One step per loss scale. In each, all streams at once add the input to the last of many sites.
template <class Kernels>
void serve_steps(const Kernels& kernels) {
  constexpr int64_t kSites = 40;
  Observation observation;
  const int64_t every = read_value<int64_t>(), length = read_value<int64_t>();
  std::vector<hx::SiteState> sites(kSites);
  std::vector<hx::HistoryEntry> history(kSites * length);
  hx::Accumulation into = observation.into(&sites.back().running);
  into.site = &sites.back();
  for (const float loss_scale : read_array<double>()) {
    into.loss_scale = &loss_scale;
    ++into.order;
    std::vector<std::thread> streams;
    for (int stream = 0; stream < kMaxStreams; ++stream) {
      streams.emplace_back([&, stream] { kernels.accumulate(observation.view(), into, stream); });
    }
    for (std::thread& stream : streams) stream.join();
    kernels.end_step({sites.data(), history.data(), kSites, length}, every);
  }
  write_array(std::vector<hx::SiteState>{sites.back()});
  observation.write();
  write_array(std::vector<hx::HistoryEntry>(history.end() - length, history.end()));
}

// Moves on by one slot and writes there, and answers with all slots and the cursor.
template <class Kernels>
void serve_store(const Kernels& kernels) {
  const Tensor input;
  const auto dtype = static_cast<hx::DType>(read_value<int64_t>());
  const int64_t slot_count = read_value<int64_t>();
  const hx::View view = hx::view_in_index_order(input.layout());
  std::vector<char> slots(slot_count * view.numel * hx::size_of(dtype));
  std::vector<hx::Cursor> cursor(1);
  kernels.store(view, {slots.data(), dtype, slot_count, view.numel, cursor.data(), 1});
  write_array(slots);
  write_array(cursor);
}

template <class Kernels>
void serve_difference(const Kernels& kernels) {
  const Tensor a, b;
  std::vector<hx::Difference> result(1);
  kernels.difference(hx::paired_views(a.layout(), b.layout()), result.data());
  write_array(result);
}

// Answers cases until the input ends.
template <class Kernels>
[[noreturn]] void serve(const Kernels& kernels) {
  void (*const kinds[])(const Kernels&) = {serve_accumulate, serve_store, serve_steps, serve_many,
                                           serve_difference};
  while (true) kinds[read_value<int64_t>()](kernels);
}

}  // namespace harness
