// A block's private 32-bit counters in shared memory, which it adds to the 64-bit totals when done.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/binning.h"
#include "cuda/geometry.cuh"
#include "cuda/platform.cuh"
#include "cuda/summary.cuh"

namespace hx::cuda {

// The table of a logarithmic histogram has a half for each sign. In each, the centre bin has a slot
// for every thread of a warp, so that zeros do not queue at one.
constexpr int kWarp = 32;
constexpr int kSlotsPerSign = kWarp + kCentreBin;
constexpr int kTableSlots = 2 * kSlotsPerSign;

// Free of branches, and with `kFine` right only for zeros and the fine bins.
template <bool kFine = false>
__device__ __forceinline__ int log_slot(int key) {
  static_assert(kWarp <= kKeysPerOctave, "only the centre bin's keys may be smaller than a warp");
  const int magnitude = key & (kKeySign - 1), place_in_warp = threadIdx.x % kWarp;
  const int distance = kFine ? greater(fine_distance(magnitude), -place_in_warp)
                             : lesser(log_distance(magnitude), magnitude - place_in_warp);
  return key / kKeySign * kSlotsPerSign + kWarp - 1 + distance;
}

template <int kCount>
__device__ __forceinline__ bool all_zero_or_fine(const float (&values)[kCount], float largest) {
  // Doubling drops the sign, and subtracting 1 turns a zero into the greatest number.
  uint32_t least = UINT32_MAX;
#pragma unroll
  for (int i = 0; i < kCount; ++i) least = lesser(least, bit_cast<uint32_t>(values[i]) * 2 - 1);
  return least >= uint32_t{kFirstFineExponent} << 24 &&
         key_of(largest) < kEndFineExponent * kKeysPerOctave;
}

__device__ inline int bin_of_log_slot(int slot) {
  const bool negative = slot >= kSlotsPerSign;
  const int distance = greater(slot - negative * kSlotsPerSign - (kWarp - 1), 0);
  return negative ? kCentreBin - distance : kCentreBin + distance;
}

// Finds an equal-width bin without float64, unless the value is too near an edge to be sure.
struct QuickBins {
  float slope;
  float intercept;
  float top;
  float reach;  // How far from a bin's middle a position can be trusted. Negative for never.

  static QuickBins of(const LinearBins& bins) {
    const double slope = bins.count / (bins.high - bins.low), intercept = -bins.low * slope;
    // Twice what rounding the slope, the intercept and the position can add up to.
    const double error = 0x1p-22 * (std::fabs(intercept) + bins.count + 1);
    if (!(error < 0.25 && slope > 0x1p-100 && slope < 0x1p100)) return {0, 0, 0, -1};
    return {static_cast<float>(slope), static_cast<float>(intercept), bins.count + 0.5f,
            static_cast<float>(0.5 - error)};
  }

  // The counter, or -1 for a doubtful value.
  template <class Real>
  __device__ int bin(Real value) const {
    const Real position =
        fmin(fmax(fma(value, Real{slope}, Real{intercept}), Real{-0.5}), Real{top});
    const Real edge = floor(position);
    return fabs(position - edge - Real{0.5}) < reach ? static_cast<int>(edge) + 1 : -1;
  }
};

__device__ __noinline__ inline int exact_bin(LinearBins bins, double value) {
  return bins.bin(value);
}

struct Tally {
  Histogram histogram;
  QuickBins quick;
  int64_t repeats;
  int zero_bin;    // Among equal-width bins.
  int table_size;  // 0 where the counters do not fit, and each value goes straight to the totals.

  static Tally of(const Histogram& histogram, int64_t repeats) {
    if (histogram.kind != Histogram::Kind::kLinear) {
      return {histogram, {}, repeats, 0, histogram.kind == Histogram::Kind::kLog ? kTableSlots : 0};
    }
    const LinearBins& bins = histogram.linear;
    const int size = bins.count + 2 <= kTableSlots ? bins.count + 2 : 0;
    return {histogram, QuickBins::of(bins), repeats, bins.bin(0), size};
  }

  // All threads must call it.
  __device__ void clear(int* table) const {
    for (int slot = threadIdx.x; slot < table_size; slot += kThreads) table[slot] = 0;
    __syncthreads();
  }

  // A barrier must lie between the last count and this.
  __device__ void flush(const int* table) const {
    const bool log = histogram.kind == Histogram::Kind::kLog;
#pragma unroll 4
    for (int slot = threadIdx.x; slot < table_size; slot += kThreads) {
      if (const int count = table[slot]) add_to_total(log ? bin_of_log_slot(slot) : slot, count);
    }
  }

  // Places that hold no finite value hold 0.
  template <class Real, int kCount>
  __device__ __forceinline__ void add(int* table, const Real (&values)[kCount],
                                      const Summary<Real>& batch) const {
    if (histogram.kind == Histogram::Kind::kNone || batch.finite == 0) return;
    const bool log = histogram.kind == Histogram::Kind::kLog;
    if (batch.min == batch.max) {
      add_to_slot(table, log ? log_slot(key_of(batch.min)) : linear_bin(batch.min), batch.finite);
    } else if (log) {
      // Finding slots is what limits the speed on 16-bit data, so the usual case has its own loop.
      bool fine = false;
      if constexpr (sizeof(Real) == 4) fine = all_zero_or_fine(values, fmax(-batch.min, batch.max));
      fine ? add_log<true>(table, values) : add_log<false>(table, values);
      if (batch.finite < kCount) add_to_slot(table, log_slot(0), batch.finite - kCount);
    } else {
      add_nonzero_linear(table, values);
      if (batch.zeros) add_to_slot(table, zero_bin, batch.zeros);
    }
  }

 private:
  template <bool kFine, class Real, int kCount>
  __device__ __forceinline__ void add_log(int* table, const Real (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) atomicAdd(&table[log_slot<kFine>(key_of(values[i]))], 1);
  }

  template <class Real>
  __device__ int linear_bin(Real value) const {
    const int bin = quick.bin(value);
    return bin >= 0 ? bin : exact_bin(histogram.linear, value);
  }

  template <class Real, int kCount>
  __device__ __forceinline__ void add_nonzero_linear(int* table,
                                                     const Real (&values)[kCount]) const {
    uint32_t left = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int bin = quick.bin(values[i]);
      const bool settled = bin >= 0 && table_size;
      if (values[i] != 0 && settled) atomicAdd(&table[bin], 1);
      if (values[i] != 0 && !settled) left |= 1u << i;
    }
    for (; left; left &= left - 1) {
      // An index that is known only at run time would move the batch out of registers.
      Real value = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) value = (left & -left) == 1u << i ? values[i] : value;
      add_to_slot(table, linear_bin(value), 1);
    }
  }

  __device__ void add_to_slot(int* table, int slot, int count) const {
    if (!table_size) return add_to_total(slot, count);
    atomicAdd(&table[slot], count);
  }

  __device__ void add_to_total(int bin, int count) const {
    using Total = unsigned long long;
    atomicAdd(reinterpret_cast<Total*>(histogram.counters + bin), Total(count) * repeats);
  }
};

}  // namespace hx::cuda
