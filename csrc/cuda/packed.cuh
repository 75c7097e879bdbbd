// bfloat16 two at a time. At 16 bits an element, instructions are the limit and not memory.
//
// Pairs are compared as float16, which orders the same bits in the same way and which every GPU has
// instructions for. It differs only past 2^120, where a batch is not taken.
#pragma once

#include <cstdint>

#include "core/accumulation.h"
#include "core/view.h"
#include "cuda/block_histogram.cuh"
#include "cuda/geometry.cuh"
#include "cuda/offsets.cuh"
#include "cuda/platform.cuh"
#include "cuda/summary.cuh"

namespace hx::cuda {

constexpr int kPairs = 16;
constexpr uint32_t kBothHalves = 0x00010001, kNanPair = 0xffffffff;

__device__ __forceinline__ float low_value(uint32_t pair) { return bit_cast<float>(pair << 16); }
__device__ __forceinline__ float high_value(uint32_t pair) {
  return bit_cast<float>(pair & 0xffff0000);
}

// One run of whole, aligned vectors. `read` returns how many places hold a value, and leaves NaN in
// the others.
struct DensePairs {
  const char* data;
  int64_t count;

  static bool can_read(const View& view) {
    return view.rank == 1 && view.channel.size == 1 && has_aligned_packs(view, kVectorBytes / 2);
  }

  explicit DensePairs(const View& view)
      : data(static_cast<const char*>(view.data)), count(view.numel) {}

  __device__ __forceinline__ int read(int64_t, int64_t step, ThreadCoord,
                                      uint32_t (&pairs)[kPairs]) const {
    constexpr int kStep = kThreads * 2 * kPairs, kPerVector = kVectorBytes / 2;
    const int64_t mine = step * kStep + threadIdx.x * kPerVector;
    const int left = static_cast<int>(lesser<int64_t>(count - mine, kStep));
    int present = 0;
#pragma unroll
    for (int i = 0; i < kPairs / 4; ++i) {
      uint4 vector{kNanPair, kNanPair, kNanPair, kNanPair};
      if (i * kThreads * kPerVector < left) {
        vector = load<uint4>(data + mine * 2 + i * kThreads * kVectorBytes);
        present += kPerVector;
      }
      pairs[4 * i] = vector.x, pairs[4 * i + 1] = vector.y;
      pairs[4 * i + 2] = vector.z, pairs[4 * i + 3] = vector.w;
    }
    const int64_t ahead = (step + gridDim.y) * kStep + threadIdx.x * 2 * kPairs;
    if (ahead < count) prefetch(data + ahead * 2);
    return present;
  }
};

// Evenly spaced rows whose innermost axis is the channel. A warp reads neighbouring channels, and a
// thread pairs up the rows of its own.
struct ColumnPairs {
  static constexpr int kLanes = kThreads / kMaxWidth;

  const char* data;
  int64_t rows;
  uint32_t row_bytes;

  static bool can_read(const View& view) {
    const int64_t stride = view.axes[0].stride;
    return view.rank == 1 && view.channel.stride == 1 && view.channel.size >= kMaxWidth &&
           stride > 1 && stride < (1 << 24);
  }

  explicit ColumnPairs(const View& view)
      : data(static_cast<const char*>(view.data)),
        rows(view.numel),
        row_bytes(static_cast<uint32_t>(view.axes[0].stride * 2)) {}

  __device__ __forceinline__ int read(int64_t channel, int64_t step, ThreadCoord coord,
                                      uint32_t (&pairs)[kPairs]) const {
    constexpr int kStep = kLanes * 2 * kPairs;
    static_assert(kStep == kThreads, "each thread prefetches one row");
    const char* const column = data + channel * 2;
    const int64_t first = step * kStep + coord.lane;
    const int present = clamped<int64_t>((rows - first + kLanes - 1) / kLanes, 0, 2 * kPairs);
    const auto value = [&](uint32_t i) -> uint32_t {
      return load<uint16_t>(column + first * row_bytes + uint64_t{i * kLanes} * row_bytes);
    };
    if (present == 2 * kPairs) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pairs[i] = value(2 * i) + (value(2 * i + 1) << 16);
    } else {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        pairs[i] = (2 * i < present ? value(2 * i) : 0xffff) +
                   ((2 * i + 1 < present ? value(2 * i + 1) : 0xffff) << 16);
      }
    }
    const int64_t ahead = (step + gridDim.y) * kStep + threadIdx.x;
    if (ahead < rows) prefetch(column + ahead * row_bytes);
    return present;
  }
};

template <class Pairs>
struct PackedReader : Pairs {
  using Real = float;
  using Pairs::Pairs;

  static bool can_read(const View& view, const Accumulation& into) {
    // Below this, few batches are whole, and the launch is most of the time.
    constexpr int64_t kMinElements = 2 * kThreads * 2 * kPairs;
    return view.dtype == DType::BFloat16 && !view.mask && !into.loss_scale &&
           into.histogram.kind != Histogram::Kind::kLinear && Pairs::can_read(view) &&
           view.numel >= 2 * kThreads && view.numel * view.channel.size >= kMinElements;
  }

  Geometry geometry(const View& view) const { return Geometry::of(view, view.numel, 2 * kPairs); }
};

// Plain sums around one shift, over the batches for which those are accurate. Each batch loses at
// most a factor of 4 to cancellation, and so does their total.
class PackedSums {
 public:
  // Whether a batch like this one is likely to be taken, around `shift_for(batch)`.
  static __device__ bool suits(const Summary<float>& batch) {
    const float largest = fmax(-batch.min, batch.max);
    return batch.finite == 2 * kPairs && (largest == 0 || (largest > kLeast && largest < kMost));
  }

  // Rounded to bfloat16, so that constant data are at a distance of exactly 0.
  static __device__ float shift_for(const Summary<float>& batch) {
    if (batch.centre * batch.centre * batch.finite < 2 * batch.squares) return 0;
    const float mean = batch.centre * Format<float>::power_of_two(batch.exponent());
    return high_value(bit_cast<uint32_t>(mean) + 0x8000);
  }

  __device__ explicit PackedSums(float shift = 0) : shift_(shift) {}

  // Takes a whole batch, and counts it in `table`, or does nothing and returns false.
  __device__ __forceinline__ bool try_add(const uint32_t (&pairs)[kPairs],
                                          const BlockHistogram& counts, int* table) {
    float sums[2] = {}, squares[2] = {}, magnitudes[2] = {};
    uint32_t low = pairs[0], high = low, zeros = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float value = half ? high_value(pairs[i]) : low_value(pairs[i]);
        const float distance = value - shift_;
        sums[half] += distance;
        squares[half] = fma(distance, distance, squares[half]);
        magnitudes[half] += fabs(value);
      }
      low = half2_min(low, pairs[i]);
      high = half2_max(high, pairs[i]);
      zeros = half2_count_below(zeros, pairs[i], kBothHalves);
    }
    const float sum = sums[0] + sums[1], square = squares[0] + squares[1];
    const float l1 = magnitudes[0] + magnitudes[1];
    const bool in_range = l1 < kMost && (l1 > kLeast || l1 == 0);
    if (!(in_range && sum * sum <= 0.75f * 2 * kPairs * square)) return false;

    if (counts.table_size && square == 0) {
      atomicAdd(&table[log_slot(key_of(low_value(low)))], 2 * kPairs);
    } else if (counts.table_size) {
      uint32_t below_fine = 0;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        below_fine =
            half2_count_below(below_fine, pairs[i], (kFirstFineExponent << 7) * kBothHalves);
      }
      if (below_fine != zeros) return false;
      count_zero_or_fine(pairs, table);
    }
    count_ += 2 * kPairs;
    sum_ += sum;
    squares_ += square;
    l1_ += l1;
    low_ = half2_min(low_, low);
    high_ = half2_max(high_, high);
    zeros_ = half2_add(zeros_, zeros);
    return true;
  }

  __device__ __forceinline__ void add_to(Summary<float>& total) const {
    if (count_ == 0) return;
    Summary<float> own;
    own.finite = count_;
    own.zeros = static_cast<int>(widen(Float16{static_cast<uint16_t>(zeros_)}) +
                                 widen(Float16{static_cast<uint16_t>(zeros_ >> 16)}));
    own.min = fmin(low_value(low_), high_value(low_));
    own.max = fmax(low_value(high_), high_value(high_));
    if (own.zeros < count_) {
      const float scale = Format<float>::power_of_two(-own.exponent()), offset = sum_ / count_;
      own.centre = shift_ * scale;
      own.offset = offset * scale;
      own.squares = fma(-offset, sum_, squares_) * scale * scale;
      own.l1 = l1_ * scale;
    }
    total.add(own);
  }

  // float16 counts exactly up to 2,048.
  static constexpr int kMaxBatches = 2048 / kPairs;

 private:
  // Between these, no square that matters underflows or overflows.
  static constexpr float kLeast = 0x1p-45f, kMost = 0x1p50f;

  // `fine_log_slot` for both halves at once, in bytes.
  static __device__ __forceinline__ void count_zero_or_fine(const uint32_t (&pairs)[kPairs],
                                                            int* table) {
    const uint32_t floor = (lane_key_of_zero() << 2) * kBothHalves;
    char* const bytes = reinterpret_cast<char*>(table);
    const int first = 2 * (kWarp - 1 + fine_distance(0)) * static_cast<int>(sizeof(int));
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t keys = half2_max(half2_abs(pairs[i]), floor) & 0x7ffc7ffc;
      const uint32_t offsets = 2 * keys + (pairs[i] >> 13 & 0x00040004);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = half ? offsets >> 16 : offsets & 0xffff;
        atomicAdd(reinterpret_cast<int*>(bytes + (first + offset)), 1);
      }
    }
  }

  float shift_;
  int count_ = 0;
  float sum_ = 0, squares_ = 0, l1_ = 0;
  uint32_t low_ = 0x7c00 * kBothHalves, high_ = 0xfc00 * kBothHalves, zeros_ = 0;
};

}  // namespace hx::cuda
