// How threads, blocks and kernels combine their results. No block ever waits for another to start,
// so nothing here depends on how many run at once.
#pragma once

#include <cstdint>

#include "core/moments.h"
#include "cuda/geometry.cuh"
#include "cuda/platform.cuh"
#include "cuda/summary.cuh"

namespace hx::cuda {

// As many records as fit in shared memory beside the largest table.
constexpr int kMergeSlots = 120;

// Lane 0 gets the sum of its column, by way of a slot for every two threads. All threads must call
// it, and it ends with a barrier.
template <class Real>
__device__ __forceinline__ void reduce_lanes(Summary<Real>& mine, ThreadCoord coord,
                                             Summary<Real>* slots) {
  int half = coord.lanes() / 2;
#pragma unroll 1
  do {
    if (coord.lane >= half && coord.lane < 2 * half) slots[coord.slot(coord.lane - half)] = mine;
    __syncthreads();
    if (coord.lane < half) mine.add(slots[coord.slot(coord.lane)]);
    __syncthreads();
  } while (half /= 2);
}

// Merges `count` rows of one record per column, in a fixed order. Lane 0 finds the result in
// `slots[coord.column]`. All threads must call it.
template <class Record>
__device__ __noinline__ void reduce_rows(const Record* rows, int count, ThreadCoord coord,
                                         Record* slots) {
  const int takers = lesser(count, kMergeSlots / coord.width());
  if (coord.lane < takers) {
    Record mine = rows[coord.slot(coord.lane)];
#pragma unroll 1
    for (int row = coord.lane + takers; row < count; row += takers) {
      mine = merged(mine, rows[coord.slot(row)]);
    }
    slots[coord.slot(coord.lane)] = mine;
  }
#pragma unroll 1
  for (int left = takers; left > 1; left -= left / 2) {
    __syncthreads();
    if (coord.lane < left / 2) {
      Record& mine = slots[coord.slot(coord.lane)];
      mine = merged(mine, slots[coord.slot(left - 1 - coord.lane)]);
    }
  }
}

// Whether this block is the last of `count` to get here. If so, it sees all that they wrote before,
// and the ticket is zero again. All threads must call it.
__device__ inline bool is_last_block(unsigned* ticket, unsigned count) {
  // The barriers extend one thread's fences to the whole block, as in a grid-wide sync.
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(ticket, count - 1) == count - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Kernels on different streams may change one record. To share these, they share a source file.
constexpr int kLocks = 4096;
static __device__ unsigned locks[kLocks];

// Runs `change` in each thread that has a record. All threads must call it.
//
// This cannot deadlock: a holder is already running, and lets go before it waits for anything. The
// vote keeps it so. Without it the compiler makes a spin loop, at whose end the threads of a warp
// that hold their locks wait for those that do not.
template <class Change>
__device__ __forceinline__ void while_locked(const Moments* record, const Change& change) {
  unsigned* const lock = &locks[reinterpret_cast<uintptr_t>(record) / sizeof(Moments) % kLocks];
  bool waiting = record != nullptr;
  do {
    if (waiting && atomicCAS(lock, 0u, 1u) == 0) {
      __threadfence();
      change();
      __threadfence();
      atomicExch(lock, 0u);
      waiting = false;
    }
  } while (__syncthreads_or(waiting));
}

}  // namespace hx::cuda
