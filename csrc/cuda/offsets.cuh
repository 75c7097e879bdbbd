// Finds the n-th unit of a strided view, with 64-bit indices and no division. A unit is one element
// or a pack of neighbours.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "cuda/platform.cuh"

namespace hx::cuda {

constexpr int kVectorBytes = sizeof(uint4);

inline int log2_above(int64_t value) {
  int bits = 0;
  while (uint64_t{1} << bits < static_cast<uint64_t>(value)) ++bits;
  return bits;
}

inline bool is_vector_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

// Whether the view's rows consist of whole packs, each of which starts on a vector's boundary.
inline bool has_aligned_packs(const View& view, int pack) {
  const int64_t bytes = size_of(view.dtype);
  const Axis& row = view.axes[0];
  bool aligned = is_vector_aligned(view.data) && row.stride == 1 && row.mask_stride == 0 &&
                 row.size % pack == 0;
  aligned &= view.channel.size == 1 || view.channel.stride * bytes % kVectorBytes == 0;
  for (int axis = 1; axis < view.rank; ++axis) {
    aligned &= view.axes[axis].stride * bytes % kVectorBytes == 0;
  }
  return aligned;
}

// Nothing writes an input while a kernel reads it.
template <class T>
__device__ __forceinline__ T load(const char* address) {
  return __ldg(reinterpret_cast<const T*>(address));
}

// Granlund and Montgomery's division by an invariant integer, for dividends below 2^63.
struct Divisor {
  uint64_t magic;
  int shift;

  static Divisor of(int64_t divisor) {
    const int shift = log2_above(divisor);
    const unsigned __int128 excess = (uint64_t{1} << shift) - divisor;
    return {static_cast<uint64_t>((excess << 64) / divisor + 1), shift};
  }

  __device__ uint64_t divide(uint64_t value) const {
    return (__umul64hi(value, magic) + value) >> shift;
  }
};

enum Operand { kData, kMask, kOperands };

// An offset in bytes is the index times the innermost stride, plus a jump each time that an axis
// wraps around. A view of at most `kCarries + 1` axes fits.
template <int kCarries>
struct OffsetCalculator {
  struct Carry {
    Divisor size;
    uint64_t jump[kOperands];
  };

  uint64_t stride[kOperands];
  int carries[kOperands];  // Up to the last that jumps.
  Carry carry[kCarries];

  static OffsetCalculator of(const View& view, int pack) {
    OffsetCalculator calculator{};
    const uint64_t bytes = size_of(view.dtype);
    uint64_t inner[kOperands] = {view.axes[0].stride * bytes * pack,
                                 static_cast<uint64_t>(view.axes[0].mask_stride)};
    for (const Operand operand : {kData, kMask}) calculator.stride[operand] = inner[operand];
    for (int axis = 1; axis < view.rank; ++axis) {
      const int64_t size = view.axes[axis - 1].size / (axis == 1 ? pack : 1);
      const uint64_t outer[kOperands] = {view.axes[axis].stride * bytes,
                                         static_cast<uint64_t>(view.axes[axis].mask_stride)};
      Carry& carry = calculator.carry[axis - 1];
      carry.size = Divisor::of(size);
      for (const Operand operand : {kData, kMask}) {
        carry.jump[operand] = outer[operand] - size * inner[operand];
        if (carry.jump[operand]) calculator.carries[operand] = axis;
        inner[operand] = outer[operand];
      }
    }
    return calculator;
  }

  // The offsets of the units `first`, `first + gap` and so on.
  template <int kCount>
  __device__ __forceinline__ void find(Operand operand, uint64_t first, uint64_t gap,
                                       uint64_t (&offsets)[kCount]) const {
    uint64_t wraps[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      wraps[i] = first + i * gap;
      offsets[i] = first * stride[operand] + i * (gap * stride[operand]);
    }
#pragma unroll 1
    for (int axis = 0; axis < carries[operand]; ++axis) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        wraps[i] = carry[axis].size.divide(wraps[i]);
        offsets[i] += wraps[i] * carry[axis].jump[operand];
      }
    }
  }
};

using AnyOffsetCalculator = OffsetCalculator<kMaxAxes - 1>;

}  // namespace hx::cuda
