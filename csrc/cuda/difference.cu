#include <stdexcept>
#include <type_traits>

#include "cuda/geometry.cuh"
#include "cuda/kernels.h"
#include "cuda/readers.cuh"
#include "cuda/reduce.cuh"

namespace hx::cuda {
namespace {

// A thread has this many loads of each tensor in flight.
constexpr int kBatch = 8;
constexpr int64_t kStep = kThreads * kBatch;
// What the parameters have room for. Views with more have at least 2^41 elements.
constexpr int kMaxPairedAxes = 40;

using Offsets = OffsetCalculator<kMaxPairedAxes - 1>;

struct Input {
  const char* data;
  DType dtype;
  int element_bytes;
  bool wide;
  Offsets offsets;

  static Input of(const View& view) {
    return {static_cast<const char*>(view.data), view.dtype, size_of(view.dtype),
            is_summed_in_double(view.dtype), Offsets::of(view, 1)};
  }

  // The elements `first`, `first + kThreads` and so on. Past the `inside` ones, NaN.
  __device__ __forceinline__ void read(int64_t first, int inside, double (&values)[kBatch]) const {
    uint64_t at[kBatch];
    offsets.find(kData, first, kThreads, at);
    // The dtype is asked once for the batch, since per element that would be most of the work.
    if (dtype == DType::Float) return fetch<uint32_t, float>(at, inside, values);
    if (dtype == DType::BFloat16) return fetch<uint16_t, BFloat16>(at, inside, values);
    if (dtype == DType::Half) return fetch<uint16_t, Float16>(at, inside, values);
    if (dtype == DType::Double) return fetch<unsigned long long, double>(at, inside, values);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = i < inside ? rare_value(data + at[i]) : NAN;
  }

 private:
  template <class Word, class T>
  __device__ __forceinline__ void fetch(const uint64_t (&at)[kBatch], int inside,
                                        double (&values)[kBatch]) const {
    Word words[kBatch];
    // All ones is NaN in each of these dtypes.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) words[i] = i < inside ? load<Word>(data + at[i]) : Word(-1);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if constexpr (std::is_same_v<T, Float16>) {
        values[i] = widen(Float16{words[i]});
      } else {
        values[i] = static_cast<RealFor<T>>(bit_cast<T>(words[i]));
      }
    }
  }

  __device__ __noinline__ double rare_value(const char* at) const {
    const unsigned long long word = element_bytes == 8   ? load<unsigned long long>(at)
                                    : element_bytes == 4 ? load<uint32_t>(at)
                                    : element_bytes == 2 ? load<uint16_t>(at)
                                                         : load<uint8_t>(at);
    return wide ? decode<double>(dtype, word) : decode<float>(dtype, static_cast<uint32_t>(word));
  }
};

struct Params {
  Input a, b;
  Offsets places;
  int64_t elements;
  Difference* result;
  Workspace* workspace;
};

static_assert(sizeof(Params) <= kMaxParameterBytes);

struct Shared {
  Difference of_thread[kThreads];
  Difference slots[kMergeSlots];
};

__device__ __forceinline__ bool both_finite(double a, double b) {
  return fabs(a) < INFINITY && fabs(b) < INFINITY;
}

__device__ __forceinline__ double add_value(OperandSums& sums, double value) {
  const double x = fma(value, sums.scale, -sums.shift);
  sums.shifted += x;
  sums.squares = fma(x, x, sums.squares);
  return x;
}

// What only a thread's first batch, or float64 values, need: a shift, and the range.
__device__ __forceinline__ void prepare(PairSums& sums, const double (&a)[kBatch],
                                        const double (&b)[kBatch]) {
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (!both_finite(a[i], b[i])) continue;
    if (sums.finite == 0) sums.a.shift = a[i] * sums.a.scale, sums.b.shift = b[i] * sums.b.scale;
    sums.a.largest = greater(sums.a.largest, fabs(a[i]));
    sums.b.largest = greater(sums.b.largest, fabs(b[i]));
  }
}

// Adds this thread's share to empty `sums`, and returns the first place of its largest gap.
__device__ __forceinline__ int64_t add_share(const Params& params, PairSums& sums) {
  uint64_t max_index = UINT64_MAX;
#pragma unroll 1
  for (int64_t first = blockIdx.x * kStep + threadIdx.x; first < params.elements;
       first += gridDim.x * kStep) {
    const int inside =
        lesser<int64_t>(ceil_div<int64_t>(params.elements - first, kThreads), kBatch);
    double a[kBatch], b[kBatch];
    uint64_t places[kBatch];
    params.a.read(first, inside, a);
    params.b.read(first, inside, b);
    params.places.find(kData, first, kThreads, places);
    if (sums.finite == 0 || params.a.wide || params.b.wide) prepare(sums, a, b);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!both_finite(a[i], b[i])) {
        sums.mismatched += a[i] != b[i] && (a[i] == a[i] || b[i] == b[i]);
        continue;
      }
      ++sums.finite;
      const double x = add_value(sums.a, a[i]), y = add_value(sums.b, b[i]);
      sums.products = fma(x, y, sums.products);
      const double gap = fabs(a[i] - b[i]), scaled = gap * sums.gap.scale;
      sums.gap.squares = fma(scaled, scaled, sums.gap.squares);
      if (gap > sums.gap.largest || (gap == sums.gap.largest && places[i] < max_index)) {
        sums.gap.largest = gap;
        max_index = places[i];
      }
    }
  }
  return static_cast<int64_t>(max_index);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    difference_kernel(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const ThreadCoord coord = coord_in_one_column();
  PairSums sums;
  int64_t max_index = 0;
  // Only a thread that meets float64 values of extreme magnitude reads its share again.
#pragma unroll 1
  for (bool scaled = false;; scaled = true) {
    max_index = add_share(params, sums);
    if (scaled || needs_no_scale(sums)) break;
    sums = with_scales(sums);
  }
  shared.of_thread[coord.lane] = difference_of(sums, max_index);
  __syncthreads();
  reduce_rows(shared.of_thread, kThreads, coord, shared.slots);
  if (gridDim.x > 1) {
    Difference* const results = params.workspace->difference_of_block;
    if (coord.lane == 0) results[blockIdx.x] = shared.slots[0];
    if (!is_last_block(&params.workspace->tickets.of_grid, gridDim.x)) return;
    reduce_rows(results, gridDim.x, coord, shared.slots);
  }
  if (coord.lane == 0) *params.result = shared.slots[0];
}

}  // namespace

void difference(const Context& context, const PairedViews& views, Difference* result,
                Workspace* workspace) {
  if (greater(greater(views.a.rank, views.b.rank), views.places.rank) > kMaxPairedAxes) {
    throw std::runtime_error("expected tensors with at most 40 dimensions that are larger than 1");
  }
  View places = views.places;
  places.dtype = DType::Byte;  // Offsets count bytes.
  const int64_t elements = views.a.numel;
  const int64_t blocks = lesser<int64_t>(ceil_div(elements, kStep), resident_blocks(context));
  launch(context, difference_kernel, dim3(static_cast<unsigned>(blocks)), kThreads, sizeof(Shared),
         Params{Input::of(views.a), Input::of(views.b), Offsets::of(places, 1), elements, result,
                workspace});
}

}  // namespace hx::cuda
