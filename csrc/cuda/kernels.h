// The CUDA side of each op. Each call queues one kernel, allocates nothing and never waits. A call
// that CUDA refuses throws std::runtime_error.
#pragma once

#include <cstdint>
#include <vector>

#include "core/accumulation.h"
#include "core/difference.h"
#include "core/paired_views.h"
#include "core/ring.h"
#include "core/site_state.h"
#include "core/view.h"

namespace hx::cuda {

constexpr int kMaxBlocks = 512;
// The most channels that a block reads at once.
constexpr int kMaxWidth = 32;

// They count the blocks that have finished, and are zero between kernels.
struct Tickets {
  unsigned of_grid;
  unsigned of_group[kMaxBlocks - 1];
};

// For the reduction across blocks. Kernels that may run at the same time need one each.
struct Workspace {
  Tickets tickets;
  union {
    Moments of_block[kMaxBlocks];
    Difference difference_of_block[kMaxBlocks];
  };
  Moments of_piece[kMaxBlocks * kMaxWidth];
};

// The stream belongs to the current device.
struct Context {
  void* stream;
  int multiprocessors;
};

Context context_for(int device, void* stream);

// Adds what the mask keeps of a view in memory order, in one pass.
void accumulate(const Context& context, const View& view, const Accumulation& into,
                Workspace* workspace);

// One kernel takes several dozen dense tensors of the usual dtypes. Any other gets its own.
void accumulate_many(const Context& context, const std::vector<Observation>& observations,
                     Workspace* workspace);

void difference(const Context& context, const PairedViews& views, Difference* result,
                Workspace* workspace);

void end_step(const Context& context, const SiteTable& table, int64_t every);

// Copies a view in index order. Writes to one ring must not run at the same time.
void store(const Context& context, const View& view, const RingWrite& write);

}  // namespace hx::cuda
