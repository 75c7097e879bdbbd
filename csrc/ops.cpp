// The ops' schemas, argument checks and dispatch, on the LibTorch stable ABI.
#include <cmath>
#include <optional>
#include <vector>

#include "arguments.h"
#include "backend.h"
#include "cpu/kernels.h"
#include "cuda_build.h"
#include "cuda_device.h"

namespace hx {
namespace {

// Without nvcc, the calls that this guards are still checked, but never linked.
constexpr bool kHasCuda = HX_HAS_CUDA;

void check_has_kernels(const Tensor& input) {
  STD_TORCH_CHECK(input.is_cpu() || (kHasCuda && input.is_cuda()), "this build has no kernel for ",
                  device_name(input));
}

cpu::Context cpu_context() {
  return {*chosen_instruction_set, [](int64_t tasks, int64_t grain, const cpu::TaskRange& run) {
            torch::stable::parallel_for(0, tasks, grain, run);
          }};
}

// `bins` is the number of equal-width bins from `low` to `high`, or 0 for logarithmic ones.
Histogram histogram_of(const std::optional<Tensor>& counters, int64_t bins, double low, double high,
                       const Tensor& input) {
  if (!counters) return {Histogram::Kind::kNone, nullptr, {}};
  if (bins == 0) {
    return {
        Histogram::Kind::kLog, records_of<int64_t>(*counters, "counters", kLogCounters, input), {}};
  }
  STD_TORCH_CHECK(bins > 0 && bins <= kMaxLinearBins, "expected 1 to ", kMaxLinearBins,
                  " bins, but found ", bins);
  STD_TORCH_CHECK(low < high && std::isfinite((high - low) * bins),
                  "expected a finite range with low < high, but found ", low, " to ", high);
  return {Histogram::Kind::kLinear, records_of<int64_t>(*counters, "counters", bins + 2, input),
          LinearBins{static_cast<int>(bins), low, high}};
}

Layout mask_layout(const Tensor& mask, const Tensor& input) {
  check_beside(mask, "the mask", input);
  const Layout layout = layout_of(mask, "the mask");
  bool fits = layout.dtype == DType::Bool && layout.rank <= input.dim();
  for (int64_t dim = 0; fits && dim < layout.rank; ++dim) fits = mask.size(dim) == input.size(dim);
  STD_TORCH_CHECK(fits, "expected a bool mask with the sizes of the input's leading dimensions");
  return layout;
}

// `record` is bare moments, or a site state, which starts with them.
void accumulate(Tensor input, Tensor record, std::optional<Tensor> counters, int64_t order,
                int64_t bins, double low, double high, std::optional<Tensor> loss_scale,
                std::optional<Tensor> mask, std::optional<Tensor> channels, int64_t channel_dim,
                std::optional<Tensor> workspace) {
  check_has_kernels(input);
  const Layout layout = layout_of(input, "the input");
  Accumulation into{};
  into.order = order;
  into.histogram = histogram_of(counters, bins, low, high, input);
  if (record.numel() == kSiteStateWords) {
    into.site = records_of<SiteState>(record, "the site state", 1, input);
    into.moments = &into.site->running;
  } else {
    into.moments = records_of<Moments>(record, "moments", 1, input);
  }
  if (loss_scale) {
    into.loss_scale =
        static_cast<float*>(buffer_of(*loss_scale, "the loss scale", ScalarType::Float, 1, input));
  }
  if (channels) {
    STD_TORCH_CHECK(channel_dim >= 0 && channel_dim < layout.rank, "expected channel_dim below ",
                    layout.rank, " and not negative, but found ", channel_dim);
    into.channels = records_of<Moments>(*channels, "channels", layout.sizes[channel_dim], input);
  }
  const Layout kept = mask ? mask_layout(*mask, input) : Layout{};
  const View view =
      view_in_memory_order(layout, mask ? &kept : nullptr, channels ? channel_dim : kNoChannelDim);
  if (input.is_cpu()) return cpu::accumulate(cpu_context(), view, into);
  if constexpr (kHasCuda) {
    STD_TORCH_CHECK(workspace, "expected a workspace for an input on ", device_name(input));
    cuda::accumulate(CudaDevice(input).context(), view, into,
                     records_of<cuda::Workspace>(*workspace, "the workspace", 1, input));
  }
}

// Each of `sites` is [count, site state], and each of `histories` is [count, length, entry].
void end_steps(std::vector<Tensor> sites, std::vector<Tensor> histories, int64_t every) {
  STD_TORCH_CHECK(every > 0, "expected every to be positive, but found ", every);
  STD_TORCH_CHECK(sites.size() == histories.size(), "expected ", sites.size(),
                  " histories, but found ", histories.size());
  std::vector<SiteTable> tables;
  for (size_t i = 0; i < sites.size(); ++i) {
    check_has_kernels(sites[i]);
    STD_TORCH_CHECK(histories[i].dim() == 3, "expected a history of three dimensions");
    const int64_t count = histories[i].size(0), length = histories[i].size(1);
    tables.push_back(
        {records_of<SiteState>(sites[i], "sites", count, sites[0]),
         records_of<HistoryEntry>(histories[i], "the history", count * length, sites[0]), count,
         length});
  }
  for (const SiteTable& table : tables) {
    if (sites[0].is_cpu()) {
      cpu::end_step(table, every);
    } else if constexpr (kHasCuda) {
      cuda::end_step(CudaDevice(sites[0]).context(), table, every);
    }
  }
}

// `slots` is [slot, element].
void store(Tensor input, Tensor slots, Tensor cursor, int64_t advance) {
  check_has_kernels(input);
  const View view = view_in_index_order(layout_of(input, "the input"));
  STD_TORCH_CHECK(slots.dim() == 2 && slots.size(0) > 0 && slots.size(1) >= view.numel,
                  "expected slots that each hold ", view.numel, " elements");
  STD_TORCH_CHECK(advance >= 0 && advance <= slots.size(0), "expected to advance by 0 to ",
                  slots.size(0), " slots, but found ", advance);
  const DType dtype = dtype_of(slots);
  STD_TORCH_CHECK(dtype == view.dtype || (is_castable(dtype) && is_castable(view.dtype)),
                  "expected no cast, or one among float64, float32, bfloat16 and float16");
  const RingWrite write{buffer_of(slots, "slots", scalar_type_of(slots), slots.numel(), input),
                        dtype,
                        slots.size(0),
                        slots.size(1),
                        records_of<Cursor>(cursor, "the cursor", 1, input),
                        advance};
  if (input.is_cpu()) return cpu::store(cpu_context(), view, write);
  if constexpr (kHasCuda) cuda::store(CudaDevice(input).context(), view, write);
}

}  // namespace

STABLE_TORCH_LIBRARY(pyhookext, library) {
  library.def(
      "accumulate(Tensor input, Tensor(a!) record, Tensor(b!)? counters, int order=0, int bins=0, "
      "float low=0.0, float high=0.0, Tensor? loss_scale=None, Tensor? mask=None, "
      "Tensor(c!)? channels=None, int channel_dim=0, Tensor(d!)? workspace=None) -> ()");
  library.def("end_step(Tensor(a!)[] sites, Tensor(b!)[] histories, int every) -> ()");
  library.def("store(Tensor input, Tensor(a!) slots, Tensor(b!) cursor, int advance) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pyhookext, CompositeExplicitAutograd, library) {
  library.impl("accumulate", TORCH_BOX(&accumulate));
  library.impl("end_step", TORCH_BOX(&end_steps));
  library.impl("store", TORCH_BOX(&store));
}

}  // namespace hx
