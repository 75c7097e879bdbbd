#include <stdexcept>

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
    unsigned long long words[kBatch];
    if (element_bytes == 8) fetch<unsigned long long>(at, inside, words);
    if (element_bytes == 4) fetch<uint32_t>(at, inside, words);
    if (element_bytes == 2) fetch<uint16_t>(at, inside, words);
    if (element_bytes == 1) fetch<uint8_t>(at, inside, words);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = i < inside ? value_of(words[i]) : NAN;
  }

 private:
  template <class Word>
  __device__ __forceinline__ void fetch(const uint64_t (&at)[kBatch], int inside,
                                        unsigned long long (&words)[kBatch]) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) words[i] = i < inside ? load<Word>(data + at[i]) : 0;
  }

  __device__ __forceinline__ double value_of(unsigned long long word) const {
    const auto low = static_cast<uint32_t>(word);
    if (dtype == DType::Float) return bit_cast<float>(low);
    if (dtype == DType::Double) return bit_cast<double>(word);
    if (dtype == DType::BFloat16) return float(BFloat16{static_cast<uint16_t>(low)});
    if (dtype == DType::Half) return widen(Float16{static_cast<uint16_t>(low)});
    return wide ? decode<double>(dtype, word) : decode<float>(dtype, low);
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

__device__ __forceinline__ double add_value(OperandSums& sums, double value, bool is_first) {
  if (is_first) sums.shift = value * sums.scale;
  const double x = fma(value, sums.scale, -sums.shift);
  sums.shifted += x;
  sums.squares = fma(x, x, sums.squares);
  sums.largest = fmax(sums.largest, fabs(value));
  return x;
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
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!(fabs(a[i]) < INFINITY && fabs(b[i]) < INFINITY)) {
        sums.mismatched += a[i] != b[i] && (a[i] == a[i] || b[i] == b[i]);
        continue;
      }
      const bool is_first = sums.finite++ == 0;
      const double x = add_value(sums.a, a[i], is_first), y = add_value(sums.b, b[i], is_first);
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
