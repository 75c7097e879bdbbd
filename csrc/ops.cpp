// The ops' schemas, argument checks and dispatch, on the LibTorch stable ABI.
#include <cmath>
#include <optional>

#include "arguments.h"
#include "backend.h"
#include "cpu/accumulate.h"

namespace hx {
namespace {

cpu::Context cpu_context(const Tensor& input) {
  STD_TORCH_CHECK(input.is_cpu(), "this build has no kernel for ", device_name(input));
  return {*chosen_instruction_set, [](int64_t tasks, int64_t grain, const cpu::TaskRange& run) {
            torch::stable::parallel_for(0, tasks, grain, run);
          }};
}

// `bins` is the number of equal-width bins from `low` to `high`, or 0 for logarithmic ones.
Histogram histogram_of(const std::optional<Tensor>& counters, int64_t bins, double low, double high,
                       const Tensor& input) {
  if (!counters) return {Histogram::Kind::kNone, nullptr, {}};
  if (bins == 0) {
    return {Histogram::Kind::kLog, state_words(*counters, "counters", kLogCounters, input), {}};
  }
  STD_TORCH_CHECK(bins > 0 && bins <= kMaxLinearBins, "expected 1 to ", kMaxLinearBins,
                  " bins, but found ", bins);
  STD_TORCH_CHECK(low < high && std::isfinite((high - low) * bins),
                  "expected a finite range with low < high, but found ", low, " to ", high);
  return {Histogram::Kind::kLinear, state_words(*counters, "counters", bins + 2, input),
          LinearBins{static_cast<int>(bins), low, high}};
}

void accumulate(Tensor input, Tensor moments, std::optional<Tensor> counters, int64_t bins,
                double low, double high) {
  const View view = view_of(input);
  auto* record = reinterpret_cast<Moments*>(state_words(moments, "moments", kMomentsWords, input));
  const Histogram histogram = histogram_of(counters, bins, low, high, input);
  cpu::accumulate(cpu_context(input), view, *record, histogram);
}

}  // namespace

STABLE_TORCH_LIBRARY(pyhookext, library) {
  library.def(
      "accumulate(Tensor input, Tensor(a!) moments, Tensor(b!)? counters, int bins=0, "
      "float low=0.0, float high=0.0) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pyhookext, CompositeExplicitAutograd, library) {
  library.impl("accumulate", TORCH_BOX(&accumulate));
}

}  // namespace hx
