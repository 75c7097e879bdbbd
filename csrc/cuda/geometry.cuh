// How a view is shared out among blocks and threads.
//
// A block reads a group of neighbouring channels, with several lanes (threads) for each. In one
// step each lane reads one batch. The blocks along y take a group's steps in turn; a block's share
// is a piece. All of it depends on the sizes and the GPU alone, so results repeat.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "cuda/offsets.cuh"
#include "cuda/platform.cuh"

namespace hx::cuda {

constexpr int kThreadBits = 8;
constexpr int kThreads = 1 << kThreadBits;
constexpr int kBlocksPerMultiprocessor = 2;
// What every GPU grants without being asked.
constexpr size_t kMaxSharedBytes = 48 * 1024, kMaxParameterBytes = 4096;

// As many as run at once.
inline int resident_blocks(const Context& context) {
  return lesser(context.multiprocessors * kBlocksPerMultiprocessor, kMaxBlocks);
}

// A thread's place in its block.
struct ThreadCoord {
  int column;  // The channel within the group.
  int lane;
  int lane_bits;

  __device__ int lanes() const { return 1 << lane_bits; }
  __device__ int width() const { return kThreads >> lane_bits; }
  // Lanes in the lower half get the slots in the lower half.
  __device__ int slot(int of_lane) const { return of_lane * width() + column; }
};

// All threads as the lanes of one column.
__device__ inline ThreadCoord coord_in_one_column() {
  return {0, static_cast<int>(threadIdx.x), kThreadBits};
}

struct Geometry {
  int64_t channels;
  int64_t groups;
  int64_t steps;
  int lane_bits;
  // Whether neighbouring threads read neighbouring channels, because those are closest in memory.
  bool across_channels;

  // A channel has `units`, of which a batch takes `units_per_batch`.
  static Geometry of(const View& view, int64_t units, int units_per_batch) {
    const Axis& channel = view.channel;
    const int64_t batches = ceil_div<int64_t>(units, units_per_batch);
    const bool across = channel.size > 1 && (view.numel == 1 || view.axes[0].stride == 0 ||
                                             channel.stride < view.axes[0].stride);
    const int most_width_bits = log2_above(lesser<int64_t>(channel.size, kMaxWidth));
    const int lane_bits =
        clamped(across ? 0 : log2_above(batches), kThreadBits - most_width_bits, kThreadBits);
    return {channel.size, ceil_div<int64_t>(channel.size, kThreads >> lane_bits),
            ceil_div(batches, int64_t{1} << lane_bits), lane_bits, across};
  }

  // No more than run at once. With several pieces, each block has exactly one group.
  dim3 grid(const Context& context) const {
    // A reduction across blocks takes about as long as this many steps.
    constexpr int64_t kStepsAlone = 4;
    const int64_t blocks = resident_blocks(context);
    const int64_t along_x = lesser(groups, blocks);
    const int64_t pieces = steps <= kStepsAlone ? 1 : lesser((steps + 1) / 2, blocks / along_x);
    return dim3(static_cast<unsigned>(along_x), static_cast<unsigned>(pieces));
  }

  __device__ ThreadCoord coord() const {
    const int thread = threadIdx.x, width_bits = kThreadBits - lane_bits;
    if (across_channels) return {thread & ((1 << width_bits) - 1), thread >> width_bits, lane_bits};
    return {thread >> lane_bits, thread & ((1 << lane_bits) - 1), lane_bits};
  }
};

}  // namespace hx::cuda
