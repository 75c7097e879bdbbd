// The ways to fill a thread's batch of values. The dtype is a run-time switch around the loads, so
// the arithmetic is compiled once per reader, not once per dtype.
//
// `read` returns how many places hold a value, and leaves NaN in the others.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/view.h"
#include "cuda/geometry.cuh"
#include "cuda/offsets.cuh"
#include "cuda/platform.cuh"

namespace hx::cuda {

inline bool is_read_in_vectors(DType dtype) {
  return dtype == DType::Float || dtype == DType::BFloat16 || dtype == DType::Half;
}

// The 16-bit value in the low half of each word.
template <int kCount>
__device__ __forceinline__ void widen_all(DType dtype, const uint32_t (&words)[kCount],
                                          float (&values)[kCount]) {
  if (dtype == DType::BFloat16) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = float(BFloat16{static_cast<uint16_t>(words[i])});
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = widen(Float16{static_cast<uint16_t>(words[i])});
  }
}

template <int kVectors, int kCount>
__device__ __forceinline__ void unpack(DType dtype, const uint4 (&vectors)[kVectors],
                                       float (&values)[kCount]) {
  uint32_t words[4 * kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    words[4 * i] = vectors[i].x, words[4 * i + 1] = vectors[i].y;
    words[4 * i + 2] = vectors[i].z, words[4 * i + 3] = vectors[i].w;
  }
  if constexpr (kCount == 4 * kVectors) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = bit_cast<float>(words[i]);
  } else if (dtype == DType::BFloat16) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = widen(Float16{static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)});
    }
  }
}

// Bit i of `kept` stands for the i-th of `kUnits` equal parts of the batch.
template <int kUnits, class Real, int kCount>
__device__ __forceinline__ int blank_all_but(uint32_t kept, Real (&values)[kCount]) {
  const int present = __popc(kept) * (kCount / kUnits);
  if (present < kCount) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!(kept >> i / (kCount / kUnits) & 1)) values[i] = NAN;
    }
  }
  return present;
}

// One run of float32, bfloat16 or float16 at any alignment, with no mask and no channels.
struct DenseReader {
  using Real = float;
  static constexpr int kBatch = 32;

  const char* data;
  int64_t count;
  int lead;  // The elements between the vector's boundary before `data`, and `data`.
  DType dtype;

  static bool can_read(const View& view) {
    return is_read_in_vectors(view.dtype) && view.rank == 1 && view.axes[0].stride == 1 &&
           !view.mask && view.channel.size == 1;
  }

  DenseReader() = default;
  explicit DenseReader(const View& view)
      : data(static_cast<const char*>(view.data)),
        count(view.numel),
        lead(reinterpret_cast<uintptr_t>(data) % kVectorBytes / size_of(view.dtype)),
        dtype(view.dtype) {}

  Geometry geometry(const View& view) const { return Geometry::of(view, lead + count, kBatch); }

  __device__ __forceinline__ int read(int64_t, int64_t step, ThreadCoord,
                                      float (&values)[kBatch]) const {
    const int64_t first = step * (kThreads * kBatch) - lead;
    if (first < 0 || first + kThreads * kBatch > count) return read_edge(first, values);
    dtype == DType::Float ? read_vectors<4>(first, values) : read_vectors<2>(first, values);
    return kBatch;
  }

 private:
  template <int kBytes>
  __device__ __forceinline__ void read_vectors(int64_t first, float (&values)[kBatch]) const {
    constexpr int kVectors = kBatch * kBytes / kVectorBytes;
    const char* const mine = data + first * kBytes + threadIdx.x * kVectorBytes;
    uint4 vectors[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = load<uint4>(mine + i * kThreads * kVectorBytes);
    // With 16-bit values, a step's own loads are too few to keep memory busy while it computes.
    const int64_t ahead = first + (int64_t{gridDim.y} * kThreads + threadIdx.x) * kBatch;
    if (kBytes == 2 && ahead < count) prefetch(data + ahead * kBytes);
    unpack(dtype, vectors, values);
  }

  __device__ __forceinline__ int read_edge(int64_t first, float (&values)[kBatch]) const {
    const int64_t mine = first + threadIdx.x;
    const int inside = clamped<int64_t>((count - mine + kThreads - 1) >> kThreadBits, 0, kBatch);
    const uint32_t kept =
        static_cast<uint32_t>((uint64_t{1} << inside) - 1) & (mine < 0 ? ~1u : ~0u);
    if (dtype == DType::Float) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        values[i] = kept >> i & 1 ? load<float>(data + (mine + i * kThreads) * 4) : 0;
      }
    } else {
      uint32_t words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        words[i] = kept >> i & 1 ? load<uint16_t>(data + (mine + i * kThreads) * 2) : 0;
      }
      widen_all(dtype, words, values);
    }
    return blank_all_but<kBatch>(kept, values);
  }
};

// Any view, as units of `pack` elements.
struct Units {
  const char* start[kOperands];
  int64_t channel_stride[kOperands];
  int64_t count;
  DType dtype;
  int element_bytes;
  AnyOffsetCalculator calculator;

  Units(const View& view, int pack)
      : start{static_cast<const char*>(view.data), reinterpret_cast<const char*>(view.mask)},
        channel_stride{view.channel.stride * size_of(view.dtype), view.channel.mask_stride},
        count(view.numel / pack),
        dtype(view.dtype),
        element_bytes(size_of(view.dtype)),
        calculator(AnyOffsetCalculator::of(view, pack)) {}

  // The units of one batch. The first `inside` of them exist.
  struct Batch {
    int64_t channel;
    int64_t first;
    int gap;
    int inside;
  };

  __device__ Batch batch(int64_t channel, int64_t step, ThreadCoord coord, int units) const {
    const int64_t first = (step * units << coord.lane_bits) + coord.lane;
    const int64_t left = (count - first + coord.lanes() - 1) >> coord.lane_bits;
    return {channel, first, coord.lanes(), static_cast<int>(clamped<int64_t>(left, 0, units))};
  }

  // Nothing here waits for a load, so all of a batch's loads are in flight together.
  template <class T, class Wide, int kUnits>
  __device__ __forceinline__ void fetch(Operand operand, Batch batch, Wide (&units)[kUnits]) const {
    constexpr int kAtOnce = 4;
    const char* const base = start[operand] + batch.channel * channel_stride[operand];
#pragma unroll
    for (int done = 0; done < kUnits; done += kAtOnce) {
      uint64_t offsets[kAtOnce];
      calculator.find(operand, batch.first + done * batch.gap, batch.gap, offsets);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        units[done + i] = done + i < batch.inside ? Wide(load<T>(base + offsets[i])) : Wide{};
      }
    }
  }

  template <int kUnits>
  __device__ __forceinline__ uint32_t kept(Batch batch) const {
    if (!start[kMask]) return (1u << batch.inside) - 1;
    uint32_t flags[kUnits], bits = 0;
    fetch<uint8_t>(kMask, batch, flags);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) bits |= flags[i] ? 1u << i : 0;
    return bits;
  }
};

// Rows of float32, bfloat16 or float16 that consist of aligned vectors.
struct VectorReader {
  using Real = float;
  static constexpr int kBatch = 32;

  Units units;

  static int pack(const View& view) { return kVectorBytes / size_of(view.dtype); }

  static bool can_read(const View& view) {
    return is_read_in_vectors(view.dtype) && has_aligned_packs(view, pack(view));
  }

  explicit VectorReader(const View& view) : units(view, pack(view)) {}

  Geometry geometry(const View& view) const {
    return Geometry::of(view, units.count, kBatch / pack(view));
  }

  __device__ __forceinline__ int read(int64_t channel, int64_t step, ThreadCoord coord,
                                      float (&values)[kBatch]) const {
    return units.dtype == DType::Float ? read_vectors<kBatch / 4>(channel, step, coord, values)
                                       : read_vectors<kBatch / 8>(channel, step, coord, values);
  }

 private:
  template <int kVectors>
  __device__ __forceinline__ int read_vectors(int64_t channel, int64_t step, ThreadCoord coord,
                                              float (&values)[kBatch]) const {
    const Units::Batch batch = units.batch(channel, step, coord, kVectors);
    uint4 vectors[kVectors];
    units.fetch<uint4>(kData, batch, vectors);
    const uint32_t kept = units.kept<kVectors>(batch);
    unpack(units.dtype, vectors, values);
    return blank_all_but<kVectors>(kept, values);
  }
};

template <class T, class Real, class Word>
__device__ __forceinline__ Real decode_as(Word word) {
  if constexpr (std::is_same_v<RealFor<T>, Real>) {
    T element;
    memcpy(&element, &word, sizeof(T));
    return static_cast<Real>(element);
  } else {
    return 0;
  }
}

// A call per element for the rarer dtypes, which would otherwise be most of the code.
template <class Real, class Word>
__device__ __noinline__ Real decode(DType dtype, Word word) {
  switch (dtype) {
#define HX_CASE(name, type) \
  case DType::name:         \
    return decode_as<type, Real>(word);
    HX_FOR_EACH_DTYPE(HX_CASE)
#undef HX_CASE
  }
  return 0;
}

// Any strides, and any dtype that is summed as `SummedAs`.
template <class SummedAs>
struct ElementReader {
  using Real = SummedAs;
  static constexpr int kBatch = 64 / sizeof(Real);

  Units units;

  explicit ElementReader(const View& view) : units(view, 1) {}

  Geometry geometry(const View& view) const { return Geometry::of(view, units.count, kBatch); }

  __device__ __forceinline__ int read(int64_t channel, int64_t step, ThreadCoord coord,
                                      Real (&values)[kBatch]) const {
    constexpr bool kNarrow = std::is_same_v<Real, float>;
    using Word = std::conditional_t<kNarrow, uint32_t, unsigned long long>;
    const Units::Batch batch = units.batch(channel, step, coord, kBatch);
    Word words[kBatch];
    if (units.element_bytes == sizeof(Word)) {
      units.fetch<Word>(kData, batch, words);
    } else if (!kNarrow || units.element_bytes == 2) {
      units.fetch<std::conditional_t<kNarrow, uint16_t, uint32_t>>(kData, batch, words);
    } else {
      units.fetch<uint8_t>(kData, batch, words);
    }
    const uint32_t kept = units.kept<kBatch>(batch);

    if (units.dtype == (kNarrow ? DType::Float : DType::Double)) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[i] = bit_cast<Real>(words[i]);
    } else if (kNarrow && (units.dtype == DType::BFloat16 || units.dtype == DType::Half)) {
      if constexpr (kNarrow) widen_all(units.dtype, words, values);
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[i] = decode<Real>(units.dtype, words[i]);
    }
    return blank_all_but<kBatch>(kept, values);
  }
};

}  // namespace hx::cuda
