// A block's private 32-bit counters in shared memory, which it adds to the 64-bit totals when done.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/binning.h"
#include "cuda/geometry.cuh"
#include "cuda/platform.cuh"
#include "cuda/summary.cuh"

namespace hx::cuda {

// The table of a logarithmic histogram has the two signs side by side. The centre bin has a pair of
// slots for every thread of a warp, so that zeros do not queue at one.
constexpr int kWarp = 32;
constexpr int kTableSlots = 2 * (kWarp + kCentreBin);

__device__ __forceinline__ int log_slot(int key) {
  static_assert(kWarp <= kKeysPerOctave, "only the centre bin's keys may be smaller than a warp");
  const int magnitude = key & (kKeySign - 1), place_in_warp = threadIdx.x % kWarp;
  const int distance = lesser(log_distance(magnitude), magnitude - place_in_warp);
  return 2 * (kWarp - 1 + distance) + key / kKeySign;
}

// The key below the fine bins that leads this thread to its own slots for the centre bin.
__device__ __forceinline__ int lane_key_of_zero() {
  return -fine_distance(0) - static_cast<int>(threadIdx.x % kWarp);
}

// `log_slot` for a zero or a value in the fine bins, in three of the scarce integer instructions.
__device__ __forceinline__ int fine_log_slot(float value) {
  const float magnitude = fmax(fabs(value), bit_cast<float>(lane_key_of_zero() << kKeyShift));
  return __funnelshift_l(bit_cast<uint32_t>(value), key_of(magnitude), 1) +
         2 * (kWarp - 1 + fine_distance(0));
}

template <int kCount>
__device__ __forceinline__ bool all_zero_or_fine(const float (&values)[kCount],
                                                 const Summary<float>& batch) {
  // A value below the fine bins adds less than a half, and all but the smallest of the others 1.
  static_assert(kFirstFineExponent == 127 - 64);
  float large[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) large[i % 2] += __saturatef(fabs(values[i]) * 0x1p63f);
  return large[0] + large[1] > static_cast<float>(batch.finite - batch.zeros) - 0.25f &&
         key_of(fmax(-batch.min, batch.max)) < kEndFineExponent * kKeysPerOctave;
}

__device__ inline int bin_of_log_slot(int slot) {
  const int distance = greater(slot / 2 - (kWarp - 1), 0);
  return slot % 2 ? kCentreBin - distance : kCentreBin + distance;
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

struct BlockHistogram {
  Histogram histogram;
  QuickBins quick;
  int64_t repeats;
  int zero_bin;    // Among equal-width bins.
  int table_size;  // 0 where the counters do not fit, and each value goes straight to the totals.

  static BlockHistogram of(const Histogram& histogram, int64_t repeats) {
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
      add_log(table, values, batch);
      if (batch.finite < kCount) add_to_slot(table, log_slot(0), batch.finite - kCount);
    } else {
      add_nonzero_linear(table, values);
      if (batch.zeros) add_to_slot(table, zero_bin, batch.zeros);
    }
  }

 private:
  template <class Real, int kCount>
  __device__ __forceinline__ void add_log(int* table, const Real (&values)[kCount],
                                          const Summary<Real>& batch) const {
    // Finding slots is what limits the speed on 16-bit data, so the usual case has its own loop.
    if constexpr (sizeof(Real) == 4) {
      if (all_zero_or_fine(values, batch)) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) atomicAdd(&table[fine_log_slot(values[i])], 1);
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) atomicAdd(&table[log_slot(key_of(values[i]))], 1);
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
