#include <type_traits>

#include "cuda/kernels.h"
#include "cuda/offsets.cuh"
#include "cuda/platform.cuh"

namespace hx::cuda {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kCopyBlocksPerMultiprocessor = 8;
// Of every castable type, these fill whole vectors.
constexpr int kCastPack = 8;

template <class OffsetCalculator>
struct Copy {
  const char* data;
  RingWrite write;
  DType dtype;
  int from_bytes, to_bytes;  // Of one element.
  int pack;                  // Elements per unit.
  int64_t units;
  int tail;  // Elements after the last unit, which only a single run can have.
  OffsetCalculator calculator;
};

template <class T, int kCount>
__device__ __forceinline__ void load_floats(const char* from, float (&values)[kCount]) {
  T elements[kCount];
  if constexpr (kCount == 1) {
    elements[0] = *reinterpret_cast<const T*>(from);
  } else {
    uint4 vectors[sizeof(elements) / kVectorBytes];
#pragma unroll
    for (int i = 0; i < int{sizeof(elements) / kVectorBytes}; ++i) {
      vectors[i] = load<uint4>(from + i * kVectorBytes);
    }
    memcpy(elements, vectors, sizeof(elements));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<T, Float16>) {
      values[i] = widen(elements[i]);
    } else {
      values[i] = cast<float>(elements[i]);
    }
  }
}

template <class T, int kCount>
__device__ __forceinline__ void store_floats(const float (&values)[kCount], char* to) {
  T elements[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) elements[i] = cast<T>(values[i]);
  if constexpr (kCount == 1) {
    *reinterpret_cast<T*>(to) = elements[0];
  } else {
    uint4 vectors[sizeof(elements) / kVectorBytes];
    memcpy(vectors, elements, sizeof(elements));
#pragma unroll
    for (int i = 0; i < int{sizeof(elements) / kVectorBytes}; ++i) {
      reinterpret_cast<uint4*>(to)[i] = vectors[i];
    }
  }
}

// Every cast goes by way of float32, so four loads and four stores make all of them.
template <int kCount>
__device__ __forceinline__ void cast_elements(const char* from, DType source, char* to,
                                              DType target) {
  float values[kCount] = {};
  int index = 0;
#define HX_LOAD(type) \
  if (static_cast<int>(source) == index++) load_floats<type>(from, values);
  HX_FOR_EACH_CASTABLE(HX_LOAD)
#undef HX_LOAD
  index = 0;
#define HX_STORE(type) \
  if (static_cast<int>(target) == index++) store_floats<type>(values, to);
  HX_FOR_EACH_CASTABLE(HX_STORE)
#undef HX_STORE
}

template <class T>
__device__ __forceinline__ void copy_as(const char* from, char* to) {
  *reinterpret_cast<T*>(to) = load<T>(from);
}

template <class OffsetCalculator>
__device__ __forceinline__ void copy_elements(const Copy<OffsetCalculator>& params,
                                              const char* from, char* to, bool packed) {
  if (params.dtype != params.write.dtype) {
    return packed ? cast_elements<kCastPack>(from, params.dtype, to, params.write.dtype)
                  : cast_elements<1>(from, params.dtype, to, params.write.dtype);
  }
  if (packed) return copy_as<uint4>(from, to);
  if (params.to_bytes == 8) return copy_as<unsigned long long>(from, to);
  if (params.to_bytes == 4) return copy_as<uint32_t>(from, to);
  if (params.to_bytes == 2) return copy_as<uint16_t>(from, to);
  copy_as<uint8_t>(from, to);
}

// In elements. The last block to have read the cursor moves it. All threads must call it.
__device__ int64_t claim_slot(const RingWrite& write) {
  Cursor& cursor = *write.cursor;
  if (write.slot_count == 1) {
    if (blockIdx.x == 0 && threadIdx.x == 0) cursor.position += write.advance;
    return 0;
  }
  int64_t& offset = shared_memory<int64_t>();
  if (threadIdx.x == 0) offset = write.slot_offset();
  __syncthreads();
  if (threadIdx.x == 0 && write.advance) {
    __threadfence();
    if (atomicInc(reinterpret_cast<unsigned*>(&cursor.scratch), gridDim.x - 1) == gridDim.x - 1) {
      __threadfence();
      cursor.position += write.advance;
    }
  }
  return offset;
}

template <class OffsetCalculator>
__global__ void __launch_bounds__(kCopyThreads)
    store_kernel(const __grid_constant__ Copy<OffsetCalculator> params) {
  char* const slot =
      static_cast<char*>(params.write.slots) + claim_slot(params.write) * params.to_bytes;
  const int64_t thread = int64_t{blockIdx.x} * kCopyThreads + threadIdx.x;
  const int unit_bytes = params.pack * params.to_bytes;
#pragma unroll 1
  for (int64_t unit = thread; unit < params.units; unit += gridDim.x * kCopyThreads) {
    uint64_t offset[1];
    params.calculator.find(kData, unit, 0, offset);
    copy_elements(params, params.data + offset[0], slot + unit * unit_bytes, params.pack > 1);
  }
  if (thread < params.tail) {
    const int64_t element = params.units * params.pack + thread;
    copy_elements(params, params.data + element * params.from_bytes,
                  slot + element * params.to_bytes, false);
  }
}

int pack_for(const View& view, const RingWrite& write) {
  const int to_bytes = size_of(write.dtype);
  const int pack = view.dtype == write.dtype ? kVectorBytes / to_bytes : kCastPack;
  const bool slots_aligned =
      is_vector_aligned(write.slots) &&
      (write.slot_count == 1 || write.slot_elements * to_bytes % kVectorBytes == 0);
  return slots_aligned && has_aligned_packs(view, view.rank == 1 ? 1 : pack) ? pack : 1;
}

template <class OffsetCalculator>
void store_with(const Context& context, const View& view, const RingWrite& write) {
  const int pack = pack_for(view, write);
  const int64_t units = view.numel / pack;
  const int64_t blocks = clamped<int64_t>(ceil_div<int64_t>(units, kCopyThreads), 1,
                                          context.multiprocessors * kCopyBlocksPerMultiprocessor);
  launch(context, store_kernel<OffsetCalculator>, dim3(static_cast<unsigned>(blocks)), kCopyThreads,
         sizeof(int64_t),
         Copy<OffsetCalculator>{static_cast<const char*>(view.data), write, view.dtype,
                                size_of(view.dtype), size_of(write.dtype), pack, units,
                                static_cast<int>(view.numel % pack),
                                OffsetCalculator::of(view, pack)});
}

}  // namespace

void store(const Context& context, const View& view, const RingWrite& write) {
  // A launch costs more with larger parameters, and nearly every view has few axes.
  constexpr int kFewCarries = 3;
  if (view.rank <= kFewCarries + 1)
    return store_with<OffsetCalculator<kFewCarries>>(context, view, write);
  store_with<AnyOffsetCalculator>(context, view, write);
}

}  // namespace hx::cuda
