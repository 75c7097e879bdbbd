#include <cstddef>

#include "cuda/block_histogram.cuh"
#include "cuda/geometry.cuh"
#include "cuda/kernels.h"
#include "cuda/packed.cuh"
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

template <class Real, int kCount>
__device__ __forceinline__ Summary<Real> count_and_summarise(Real (&values)[kCount], int present,
                                                             float factor,
                                                             const BlockHistogram& counts,
                                                             int* table) {
  if (factor != 1) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= factor;
  }
  const Summary<Real> batch = summarise(values, present);
  counts.add(table, values, batch);
  return batch;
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
    round.add(count_and_summarise(values, present, factor, params.plan.counts, table));
  }
  return round;
}

// The same for pairs. A batch that the packed sums do not take goes the usual way, and tells what
// to try for the next.
template <class Pairs>
__device__ __forceinline__ Summary<float> read_round(const Params<PackedReader<Pairs>>& params,
                                                     int64_t channel, int64_t step, float) {
  static_assert(kStepsPerRound <= PackedSums::kMaxBatches);
  const Geometry& geometry = params.plan.geometry;
  const ThreadCoord coord = geometry.coord();
  int* const table = shared_memory<Shared>().table;
  const int64_t end = lesser<int64_t>(step + kStepsPerRound * gridDim.y, geometry.steps);
  Summary<float> round;
  PackedSums sums;
  bool promising = true;
#pragma unroll 1
  for (; step < end; step += gridDim.y) {
    uint32_t pairs[kPairs];
    const int present = params.reader.read(channel, step, coord, pairs);
    // A place without a value holds NaN, for which no batch is taken.
    if (present == 0 || (promising && sums.try_add(pairs, params.plan.counts, table))) continue;
    sums.add_to(round);
    float values[2 * kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      values[2 * i] = low_value(pairs[i]), values[2 * i + 1] = high_value(pairs[i]);
    }
    const Summary<float> batch = count_and_summarise(values, present, 1, params.plan.counts, table);
    round.add(batch);
    promising = PackedSums::suits(batch);
    sums = PackedSums(promising ? PackedSums::shift_for(batch) : 0);
  }
  sums.add_to(round);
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

size_t shared_bytes_for(const BlockHistogram& counts) {
  return offsetof(Shared, table) + counts.table_size * sizeof(int);
}

template <class Reader>
void accumulate_with(const Context& context, const View& view, const Accumulation& into,
                     Workspace* workspace) {
  const Reader reader(view);
  const Plan plan{reader.geometry(view), into, BlockHistogram::of(into.histogram, view.repeats),
                  workspace};
  launch(context, accumulate_kernel<Reader>, plan.geometry.grid(context), kThreads,
         shared_bytes_for(plan.counts), Params<Reader>{plan, reader});
}

// Many dense tensors, each cut into chunks of one block. As many as the parameters have room for.
struct ManyTensors {
  static constexpr int kMaxTensors = 72, kStepsPerChunk = 16, kMaxChunks = kMaxBlocks * kMaxWidth;
  static constexpr int64_t kStep = kThreads * DenseReader::kBatch;
  // A larger tensor fills the GPU alone, for far longer than its launch takes.
  static constexpr int64_t kMaxElements = 1 << 24;

  struct Entry {
    DenseReader reader;
    Moments* moments;
    int64_t* counters;
    int64_t order;
  };

  Accumulation into;  // Of any one of them.
  BlockHistogram counts;
  Workspace* workspace;
  int size;
  int first_chunk[kMaxTensors + 1];
  Entry entries[kMaxTensors];

  static bool can_take(const View& view) {
    return DenseReader::can_read(view) && view.repeats == 1 && view.numel <= kMaxElements;
  }

  void add(const View& view, const Accumulation& own) {
    const DenseReader reader(view);
    const int64_t chunks = ceil_div(reader.lead + reader.count, kStep * kStepsPerChunk);
    first_chunk[size + 1] = first_chunk[size] + static_cast<int>(chunks);
    entries[size++] = {reader, own.moments, own.histogram.counters, own.order};
  }

  __device__ int tensor_of(int chunk) const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_chunk[middle] <= chunk) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  static_assert(kStepsPerChunk <= kStepsPerRound && kMaxTensors < kMaxBlocks);
  static_assert(kMaxTensors * (kMaxElements / kStep / kStepsPerChunk + 1) <= kMaxChunks);
};

static_assert(sizeof(ManyTensors) <= kMaxParameterBytes);

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    accumulate_many_kernel(const __grid_constant__ ManyTensors many) {
  const int tensor = many.tensor_of(blockIdx.x), first_chunk = many.first_chunk[tensor];
  const int chunks = many.first_chunk[tensor + 1] - first_chunk;
  const ManyTensors::Entry entry = many.entries[tensor];
  Accumulation into = many.into;
  into.moments = entry.moments;
  into.site = into.site ? reinterpret_cast<SiteState*>(entry.moments) : nullptr;
  into.order = entry.order;
  BlockHistogram counts = many.counts;
  counts.histogram.counters = entry.counters;
  const ThreadCoord coord = coord_in_one_column();
  Shared& shared = shared_memory<Shared>();

  // As in accumulate_kernel, a paused block still takes its ticket.
  const bool paused = __syncthreads_or(threadIdx.x == 0 && into.paused());
  Summary<float> own;
  if (!paused) {
    const float factor = into.factor();
    counts.clear(shared.table);
    const int first = (blockIdx.x - first_chunk) * ManyTensors::kStepsPerChunk;
    const int64_t steps = ceil_div(entry.reader.lead + entry.reader.count, ManyTensors::kStep);
    const int end = lesser<int64_t>(first + ManyTensors::kStepsPerChunk, steps);
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      float values[DenseReader::kBatch];
      if (const int present = entry.reader.read(0, step, coord, values)) {
        own.add(count_and_summarise(values, present, factor, counts, shared.table));
      }
    }
    reduce_lanes(own, coord, reinterpret_cast<Summary<float>*>(shared.slots));
    counts.flush(shared.table);
  }
  Moments* const pieces = many.workspace->of_piece;
  if (coord.lane == 0) (chunks > 1 ? pieces[blockIdx.x] : shared.slots[0]) = own.moments();
  if (chunks > 1) {
    if (!is_last_block(&many.workspace->tickets.of_group[tensor], chunks) || paused) return;
    reduce_rows(pieces + first_chunk, chunks, coord, shared.slots);
  }
  while_locked(coord.lane == 0 && !paused ? into.moments : nullptr,
               [&] { into.commit(shared.slots[0]); });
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
  if (PackedReader<DensePairs>::can_read(view, into))
    run = accumulate_with<PackedReader<DensePairs>>;
  if (PackedReader<ColumnPairs>::can_read(view, into))
    run = accumulate_with<PackedReader<ColumnPairs>>;
  run(context, view, into, workspace);
}

void accumulate_many(const Context& context, const std::vector<Observation>& observations,
                     Workspace* workspace) {
  if (observations.empty()) return;
  ManyTensors many{};
  many.into = observations[0].into;
  many.counts = BlockHistogram::of(many.into.histogram, 1);
  many.workspace = workspace;
  const auto run = [&] {
    if (many.size == 0) return;
    launch(context, accumulate_many_kernel, dim3(many.first_chunk[many.size]), kThreads,
           shared_bytes_for(many.counts), many);
    many.size = 0;
  };
  for (const auto& [input, into] : observations) {
    const View view = view_in_memory_order(input);
    if (view.numel == 0) continue;
    ManyTensors::can_take(view) ? many.add(view, into) : accumulate(context, view, into, workspace);
    if (many.size == ManyTensors::kMaxTensors) run();
  }
  run();
}

void end_step(const Context& context, const SiteTable& table, int64_t every) {
  if (table.count == 0) return;
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(table.count, kSitesPerBlock));
  launch(context, end_step_kernel, dim3(blocks), kSitesPerBlock, 0, StepEnd{table, every});
}

}  // namespace hx::cuda
