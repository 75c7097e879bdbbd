#include <cstddef>

#include "cuda/block_histogram.cuh"
#include "cuda/geometry.cuh"
#include "cuda/kernels.h"
#include "cuda/readers.cuh"
#include "cuda/reduce.cuh"
#include "cuda/summary.cuh"

namespace hx::cuda {
namespace {

// A round ends in float64. It is short enough that float32's rounding stays below 1e-5 at worst.
constexpr int kStepsPerRound = 64;
// A round counts at most 2^19 values, so the 32-bit table cannot overflow in this many.
constexpr int kRoundsPerFlush = 64;

struct Plan {
  Geometry geometry;
  Accumulation into;
  BlockHistogram counts;
  Workspace* workspace;
};

template <class Reader>
struct Params {
  Plan plan;
  Reader reader;
};

struct Shared {
  Moments slots[kMergeSlots];
  // Until the block is done, lane 0 of each column is alone in using these two.
  Moments of_channel[kMaxWidth];
  Moments of_block[kMaxWidth];
  int table[kTableSlots];  // Only as much is allocated as the histogram needs.
};

// What every GPU grants without being asked.
constexpr size_t kMaxSharedBytes = 48 * 1024, kMaxParameterBytes = 4096;
static_assert(sizeof(Shared) <= kMaxSharedBytes);
static_assert(sizeof(Params<VectorReader>) <= kMaxParameterBytes);
static_assert(sizeof(Params<DenseReader>) <= 256, "a launch costs more with larger parameters");
static_assert(kThreads / 2 * sizeof(Summary<double>) <= sizeof(Shared::slots), "see reduce_lanes");

// The last block of a group to finish merges the pieces, and adds them to the channels' records.
__device__ __noinline__ void finish_group(const Plan& plan, int64_t group, bool paused) {
  Shared& shared = shared_memory<Shared>();
  const ThreadCoord coord = plan.geometry.coord();
  const Moments* results = shared.of_channel;
  if (gridDim.y > 1) {
    Moments* const pieces = plan.workspace->of_piece + group * gridDim.y * coord.width();
    if (coord.lane == 0) pieces[coord.slot(blockIdx.y)] = shared.of_channel[coord.column];
    if (!is_last_block(&plan.workspace->tickets.of_group[group], gridDim.y) || paused) return;
    reduce_rows(pieces, gridDim.y, coord, shared.slots);
    results = shared.slots;
  }
  const int64_t channel = group * coord.width() + coord.column;
  const bool commits = coord.lane == 0 && channel < plan.geometry.channels && !paused;
  Moments* const record = commits ? plan.into.channels + channel : nullptr;
  while_locked(record, [&] {
    *record = merged(*record, repeated(results[coord.column], plan.counts.repeats));
  });
}

// The last block to finish merges all blocks' results, and adds them to the whole tensor's record.
__device__ __noinline__ void finish_block(const Plan& plan, bool paused) {
  Shared& shared = shared_memory<Shared>();
  const ThreadCoord coord = coord_in_one_column();
  __syncthreads();
  reduce_rows(shared.of_block, plan.geometry.coord().width(), coord, shared.slots);
  if (const unsigned blocks = gridDim.x * gridDim.y; blocks > 1) {
    Moments* const results = plan.workspace->of_block;
    if (coord.lane == 0) results[blockIdx.y * gridDim.x + blockIdx.x] = shared.slots[0];
    if (!is_last_block(&plan.workspace->tickets.of_grid, blocks) || paused) return;
    reduce_rows(results, blocks, coord, shared.slots);
  }
  while_locked(coord.lane == 0 && !paused ? plan.into.moments : nullptr,
               [&] { plan.into.commit(repeated(shared.slots[0], plan.counts.repeats)); });
}

// One thread's batches from `step` on, for one round.
template <class Reader, class Real = typename Reader::Real>
__device__ __forceinline__ Summary<Real> read_round(const Params<Reader>& params, int64_t channel,
                                                    int64_t step, float factor) {
  const Geometry& geometry = params.plan.geometry;
  const ThreadCoord coord = geometry.coord();
  int* const table = shared_memory<Shared>().table;
  const int64_t end = lesser<int64_t>(step + kStepsPerRound * gridDim.y, geometry.steps);
  Summary<Real> round;
#pragma unroll 1
  for (; step < end; step += gridDim.y) {
    Real values[Reader::kBatch];
    const int present = params.reader.read(channel, step, coord, values);
    if (present == 0) continue;
    if (factor != 1) {
#pragma unroll
      for (int i = 0; i < Reader::kBatch; ++i) values[i] *= factor;
    }
    const Summary<Real> batch = summarise(values, present);
    params.plan.counts.add(table, values, batch);
    round.add(batch);
  }
  return round;
}

template <class Reader>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    accumulate_kernel(const __grid_constant__ Params<Reader> params) {
  using Round = Summary<typename Reader::Real>;
  const Plan& plan = params.plan;
  const Geometry& geometry = plan.geometry;
  const ThreadCoord coord = geometry.coord();
  Shared& shared = shared_memory<Shared>();

  // A paused block reads nothing, but still takes its tickets. Were a step to end on another stream
  // meanwhile, blocks would disagree, and a ticket left half counted would spoil every later call.
  const bool paused = __syncthreads_or(threadIdx.x == 0 && plan.into.paused());
  if (coord.lane == 0) shared.of_channel[coord.column] = shared.of_block[coord.column] = Moments{};
  if (paused) {
    if (plan.into.channels) finish_group(plan, blockIdx.x, true);
    return finish_block(plan, true);
  }

  const float factor = plan.into.factor();
  plan.counts.clear(shared.table);
  unsigned rounds = 0;
  for (int64_t group = blockIdx.x; group < geometry.groups; group += gridDim.x) {
    const int64_t channel = group * coord.width() + coord.column;
    for (int64_t step = blockIdx.y; step < geometry.steps; step += kStepsPerRound * gridDim.y) {
      Round round =
          channel < geometry.channels ? read_round(params, channel, step, factor) : Round{};
      reduce_lanes(round, coord, reinterpret_cast<Round*>(shared.slots));
      if (coord.lane == 0) {
        shared.of_channel[coord.column] = merged(shared.of_channel[coord.column], round.moments());
      }
      if (++rounds % kRoundsPerFlush == 0) {
        plan.counts.flush(shared.table);
        plan.counts.clear(shared.table);
      }
    }
    if (plan.into.channels) finish_group(plan, group, false);
    if (coord.lane == 0) {
      Moments& of_channel = shared.of_channel[coord.column];
      shared.of_block[coord.column] = merged(shared.of_block[coord.column], of_channel);
      of_channel = Moments{};
    }
  }
  plan.counts.flush(shared.table);
  finish_block(plan, false);
}

template <class Reader>
void accumulate_with(const Context& context, const View& view, const Accumulation& into,
                     Workspace* workspace) {
  const Reader reader(view);
  const Plan plan{reader.geometry(view), into, BlockHistogram::of(into.histogram, view.repeats),
                  workspace};
  const size_t shared_bytes = offsetof(Shared, table) + plan.counts.table_size * sizeof(int);
  launch(context, accumulate_kernel<Reader>, plan.geometry.grid(context), kThreads, shared_bytes,
         Params<Reader>{plan, reader});
}

struct StepEnd {
  SiteTable table;
  int64_t every;
};

constexpr int kSitesPerBlock = 32;

__global__ void end_step_kernel(const __grid_constant__ StepEnd params) {
  const int64_t index = int64_t{blockIdx.x} * kSitesPerBlock + threadIdx.x;
  while_locked(index < params.table.count ? &params.table.sites[index].running : nullptr,
               [&] { hx::end_step(params.table, index, params.every); });
}

}  // namespace

void accumulate(const Context& context, const View& view, const Accumulation& into,
                Workspace* workspace) {
  if (view.numel == 0) return;
  auto* run = accumulate_with<ElementReader<float>>;
  if (is_summed_in_double(view.dtype)) run = accumulate_with<ElementReader<double>>;
  if (VectorReader::can_read(view)) run = accumulate_with<VectorReader>;
  if (DenseReader::can_read(view)) run = accumulate_with<DenseReader>;
  run(context, view, into, workspace);
}

void end_step(const Context& context, const SiteTable& table, int64_t every) {
  if (table.count == 0) return;
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(table.count, kSitesPerBlock));
  launch(context, end_step_kernel, dim3(blocks), kSitesPerBlock, 0, StepEnd{table, every});
}

}  // namespace hx::cuda
