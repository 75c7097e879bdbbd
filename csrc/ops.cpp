// The ops' schemas, argument checks and dispatch, on the LibTorch stable ABI.
#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "backend.h"
#include "cpu/kernels.h"
#include "cuda_build.h"
#include "cuda_device.h"
#include "stable_tensor.h"

namespace hx {
namespace {

// Without nvcc, the calls that this guards are still checked, but never linked.
constexpr bool kHasCuda = HX_HAS_CUDA;

void check_has_kernels(int device) {
  STD_TORCH_CHECK(device == kCpu || (kHasCuda && device != kOtherDevice),
                  "this build has no kernel for ", device_name(device));
}

cpu::Context cpu_context() {
  return {*chosen_instruction_set, [](int64_t tasks, int64_t grain, const cpu::TaskRange& run) {
            torch::stable::parallel_for(0, tasks, grain, run);
          }};
}

Histogram histogram_of(const TensorRef& counters, BinsArgument bins, int device) {
  const auto [count, low, high] = bins;
  if (count == 0) {
    return {
        Histogram::Kind::kLog, records_of<int64_t>(counters, "counters", kLogCounters, device), {}};
  }
  STD_TORCH_CHECK(count > 0 && count <= kMaxLinearBins, "expected 1 to ", kMaxLinearBins,
                  " bins, but found ", count);
  STD_TORCH_CHECK(low < high && std::isfinite((high - low) * count),
                  "expected a finite range with low < high, but found ", low, " to ", high);
  return {Histogram::Kind::kLinear, records_of<int64_t>(counters, "counters", count + 2, device),
          LinearBins{static_cast<int>(count), low, high}};
}

const float* loss_scale_of(const std::optional<TensorRef>& scale, int device) {
  if (!scale) return nullptr;
  return static_cast<float*>(buffer_of(*scale, "the loss scale", DType::Float, 1, device));
}

[[maybe_unused]] cuda::Workspace* workspace_of(const std::optional<TensorRef>& words, int device) {
  STD_TORCH_CHECK(words, "expected a workspace for an input on ", device_name(device));
  return records_of<cuda::Workspace>(*words, "the workspace", 1, device);
}

void check_mask(const TensorRef& mask, const TensorRef& input) {
  check_on(input.device, mask, "the mask");
  bool fits = mask.dtype == DType::Bool && mask.rank <= input.rank;
  for (int64_t dim = 0; fits && dim < mask.rank; ++dim) fits = mask.sizes[dim] == input.sizes[dim];
  STD_TORCH_CHECK(fits, "expected a bool mask with the sizes of the input's leading dimensions");
}

// Into the first of `rows` records, which are site states or bare moments.
Accumulation into_records(const TensorRef& records, int64_t rows, int device) {
  Accumulation into{};
  if (records.numel() == rows * kSiteStateWords) {
    into.site = records_of<SiteState>(records, "the site state", rows, device);
    into.moments = reinterpret_cast<Moments*>(into.site);
  } else {
    into.moments = records_of<Moments>(records, "moments", rows, device);
  }
  return into;
}

void accumulate(Tensor input, Tensor record, std::optional<Tensor> counters, int64_t order,
                int64_t bins, double low, double high, std::optional<Tensor> loss_scale,
                std::optional<Tensor> mask, std::optional<Tensor> channels, int64_t channel_dim,
                std::optional<Tensor> workspace) {
  check_and_accumulate({to_read(input, "the input"),
                        to_write(record, "the record"),
                        to_write(counters, "counters"),
                        order,
                        {bins, low, high},
                        to_read(loss_scale, "the loss scale"),
                        to_read(mask, "the mask"),
                        to_write(channels, "channels"),
                        channel_dim,
                        to_write(workspace, "the workspace")});
}

// `table` is [row, record]. `counters` has a histogram for each input, or is empty. Nothing is
// written unless all the arguments are sound.
void accumulate_many(std::vector<Tensor> inputs, Tensor table, std::vector<int64_t> rows,
                     std::vector<Tensor> counters, int64_t order, int64_t bins, double low,
                     double high, std::optional<Tensor> loss_scale,
                     std::optional<Tensor> workspace) {
  const TensorRef records = to_write(table, "the table");
  const int device = records.device;
  check_has_kernels(device);
  STD_TORCH_CHECK(records.rank == 2, "expected a table of two dimensions");
  STD_TORCH_CHECK(rows.size() == inputs.size(), "expected ", inputs.size(), " rows, but found ",
                  rows.size());
  STD_TORCH_CHECK(counters.empty() || counters.size() == inputs.size(), "expected ", inputs.size(),
                  " histograms or none, but found ", counters.size());
  Accumulation first = into_records(records, records.sizes[0], device);
  first.loss_scale = loss_scale_of(to_read(loss_scale, "the loss scale"), device);

  std::vector<Observation> observations;
  observations.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorRef input = to_read(inputs[i], "an input");
    check_on(input.device, records, "the table");
    STD_TORCH_CHECK(rows[i] >= 0 && rows[i] < records.sizes[0], "expected a row from 0 to ",
                    records.sizes[0] - 1, ", but found ", rows[i]);
    Accumulation into = first;
    if (into.site) into.site += rows[i];
    into.moments = into.site ? &into.site->running : into.moments + rows[i];
    into.order = order ? order + static_cast<int64_t>(i) : 0;
    if (!counters.empty()) {
      into.histogram = histogram_of(to_write(counters[i], "counters"), {bins, low, high}, device);
    }
    observations.push_back({input, into});
  }
  if (device == kCpu) return cpu::accumulate_many(cpu_context(), observations);
  if constexpr (kHasCuda) {
    cuda::accumulate_many(CudaDevice(device).context(), observations,
                          workspace_of(to_write(workspace, "the workspace"), device));
  }
}

// Overwrites `record`.
void difference(Tensor a, Tensor b, Tensor record, std::optional<Tensor> workspace) {
  const TensorRef first = to_read(a, "a"), second = to_read(b, "b");
  const int device = first.device;
  check_has_kernels(device);
  check_on(device, second, "b");
  STD_TORCH_CHECK(
      std::equal(first.sizes, first.sizes + first.rank, second.sizes, second.sizes + second.rank) &&
          first.numel() > 0,
      "expected two tensors of one shape that are not empty");
  auto* const result =
      records_of<Difference>(to_write(record, "the record"), "the record", 1, device);
  const PairedViews views = paired_views(first, second);
  if (device == kCpu) return cpu::difference(cpu_context(), views, result);
  if constexpr (kHasCuda) {
    cuda::difference(CudaDevice(device).context(), views, result,
                     workspace_of(to_write(workspace, "the workspace"), device));
  }
}

// Each of `sites` is [count, site state], and each of `histories` is [count, length, entry].
void end_steps(std::vector<Tensor> sites, std::vector<Tensor> histories, int64_t every) {
  STD_TORCH_CHECK(every > 0, "expected every to be positive, but found ", every);
  STD_TORCH_CHECK(sites.size() == histories.size(), "expected ", sites.size(),
                  " histories, but found ", histories.size());
  if (sites.empty()) return;
  const int device = to_read(sites[0], "sites").device;
  check_has_kernels(device);
  std::vector<SiteTable> tables;
  for (size_t i = 0; i < sites.size(); ++i) {
    const TensorRef history = to_write(histories[i], "the history");
    STD_TORCH_CHECK(history.rank == 3, "expected a history of three dimensions");
    const int64_t count = history.sizes[0], length = history.sizes[1];
    tables.push_back({records_of<SiteState>(to_write(sites[i], "sites"), "sites", count, device),
                      records_of<HistoryEntry>(history, "the history", count * length, device),
                      count, length});
  }
  for (const SiteTable& table : tables) {
    if (device == kCpu) {
      cpu::end_step(table, every);
    } else if constexpr (kHasCuda) {
      cuda::end_step(CudaDevice(device).context(), table, every);
    }
  }
}

// `slots` is [slot, element].
void store(Tensor input, Tensor slots, Tensor cursor, int64_t advance) {
  const TensorRef from = to_read(input, "the input"), to = to_write(slots, "slots");
  const int device = from.device;
  check_has_kernels(device);
  const View view = view_in_index_order(from);
  STD_TORCH_CHECK(to.rank == 2 && to.sizes[0] > 0 && to.sizes[1] >= view.numel,
                  "expected slots that each hold ", view.numel, " elements");
  STD_TORCH_CHECK(advance >= 0 && advance <= to.sizes[0], "expected to advance by 0 to ",
                  to.sizes[0], " slots, but found ", advance);
  STD_TORCH_CHECK(to.dtype == view.dtype || (is_castable(to.dtype) && is_castable(view.dtype)),
                  "expected no cast, or one among float64, float32, bfloat16 and float16");
  const RingWrite write{buffer_of(to, "slots", to.dtype, to.numel(), device),
                        to.dtype,
                        to.sizes[0],
                        to.sizes[1],
                        records_of<Cursor>(to_write(cursor, "the cursor"), "the cursor", 1, device),
                        advance};
  if (device == kCpu) return cpu::store(cpu_context(), view, write);
  if constexpr (kHasCuda) cuda::store(CudaDevice(device).context(), view, write);
}

}  // namespace

void check_and_accumulate(const AccumulateArguments& arguments) {
  const auto& [input, record, counters, order, bins, loss_scale, mask, channels, channel_dim,
               workspace] = arguments;
  const int device = input.device;
  check_has_kernels(device);
  Accumulation into = into_records(record, 1, device);
  into.order = order;
  into.loss_scale = loss_scale_of(loss_scale, device);
  if (counters) into.histogram = histogram_of(*counters, bins, device);
  if (channels) {
    STD_TORCH_CHECK(channel_dim >= 0 && channel_dim < input.rank, "expected channel_dim below ",
                    input.rank, " and not negative, but found ", channel_dim);
    into.channels = records_of<Moments>(*channels, "channels", input.sizes[channel_dim], device);
  }
  if (mask) check_mask(*mask, input);
  const View view =
      view_in_memory_order(input, mask ? &*mask : nullptr, channels ? channel_dim : kNoChannelDim);
  if (device == kCpu) return cpu::accumulate(cpu_context(), view, into);
  if constexpr (kHasCuda) {
    cuda::accumulate(CudaDevice(device).context(), view, into, workspace_of(workspace, device));
  }
}

STABLE_TORCH_LIBRARY(pyhookext, library) {
  library.def(
      "accumulate(Tensor input, Tensor(a!) record, Tensor(b!)? counters, int order=0, int bins=0, "
      "float low=0.0, float high=0.0, Tensor? loss_scale=None, Tensor? mask=None, "
      "Tensor(c!)? channels=None, int channel_dim=0, Tensor(d!)? workspace=None) -> ()");
  library.def(
      "accumulate_many(Tensor[] inputs, Tensor(a!) table, int[] rows, Tensor(b!)[] counters, "
      "int order=0, int bins=0, float low=0.0, float high=0.0, Tensor? loss_scale=None, "
      "Tensor(c!)? workspace=None) -> ()");
  library.def(
      "difference(Tensor a, Tensor b, Tensor(a!) record, Tensor(b!)? workspace=None) -> ()");
  library.def("end_step(Tensor(a!)[] sites, Tensor(b!)[] histories, int every) -> ()");
  library.def("store(Tensor input, Tensor(a!) slots, Tensor(b!) cursor, int advance) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pyhookext, CompositeExplicitAutograd, library) {
  library.impl("accumulate", TORCH_BOX(&accumulate));
  library.impl("accumulate_many", TORCH_BOX(&accumulate_many));
  library.impl("difference", TORCH_BOX(&difference));
  library.impl("end_step", TORCH_BOX(&end_steps));
  library.impl("store", TORCH_BOX(&store));
}

}  // namespace hx
