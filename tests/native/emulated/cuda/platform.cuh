// Stands in for csrc/cuda/platform.cuh, so that the kernels' own source runs on the CPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>

#include "core/elements.h"
#include "core/ring.h"
#include "cuda/kernels.h"
#include "emulator.h"

#ifdef __SANITIZE_THREAD__
// GCC's TSan overlooks a struct that is passed to a call, or assigned from one.
#define __global__ __attribute__((flatten))
#else
#define __global__
#endif
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define threadIdx (emulator::place().thread)
#define blockIdx (emulator::place().block)
#define gridDim (emulator::place().grid)

namespace hx::cuda {

using emulator::dim3;
using emulator::Site;
using std::fabs, std::floor, std::fma, std::fmax, std::fmin, std::sqrt;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

template <class Params>
void launch(const Context&, void (*kernel)(Params), dim3 blocks, int threads, size_t shared_bytes,
            Params params) {
  emulator::launch([&] { kernel(params); }, blocks, threads, shared_bytes);
}

template <class T>
T& shared_memory() {
  return *static_cast<T*>(emulator::place().shared_memory);
}

inline float widen(Float16 half) { return static_cast<float>(half); }

// `operation` gets the values and the bits of two halves, and returns the bits of the result.
template <class Operation>
uint32_t on_halves(uint32_t a, uint32_t b, const Operation& operation) {
  const auto on = [&](uint16_t x, uint16_t y) -> uint32_t {
    return operation(widen(Float16{x}), widen(Float16{y}), x, y);
  };
  return on(a, b) | on(a >> 16, b >> 16) << 16;
}

inline uint32_t half2_abs(uint32_t a) { return a & 0x7fff7fff; }

inline uint32_t half2_min(uint32_t a, uint32_t b) {
  return on_halves(a, b, [](float x, float y, int i, int j) { return x < y || y != y ? i : j; });
}

inline uint32_t half2_max(uint32_t a, uint32_t b) {
  return on_halves(a, b, [](float x, float y, int i, int j) { return x > y || y != y ? i : j; });
}

inline uint32_t half2_add(uint32_t a, uint32_t b) {
  return on_halves(a, b, [](float x, float y, int, int) { return cast<Float16>(x + y).bits; });
}

inline uint32_t half2_count_below(uint32_t count, uint32_t a, uint32_t limit) {
  const auto one_if_below = [](float x, float y, int, int) { return fabs(x) < y ? 0x3c00 : 0; };
  return half2_add(count, on_halves(a, limit, one_if_below));
}

template <class T>
T __ldg(const T* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T)) emulator::fail("misaligned load");
  return *address;
}

inline void prefetch(const char* address) { *static_cast<const volatile char*>(address); }

inline float __saturatef(float value) { return clamped(value, 0.0f, 1.0f); }

inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, int shift) {
  return (uint64_t{high} << 32 | low) << shift >> 32;
}

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline bool __syncthreads_or(bool vote, Site site = {}) { return emulator::barrier(vote, site); }
inline void __syncthreads(Site site = {}) { emulator::barrier(false, site); }
inline void __threadfence(Site site = {}) { emulator::fence(site); }

// Like CUDA's, these order nothing without a fence.
template <class T, class Change>
T update(T* address, Site site, const Change& change) {
  if (emulator::is_sabotaged(site)) {
    const T old = *address;
    *address = change(old);
    return old;
  }
  emulator::before_atomic(address);
  T old = __atomic_load_n(address, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(address, &old, change(old), true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
  }
  return old;
}

template <class T>
T atomicAdd(T* address, T value, Site site = {}) {
  return update(address, site, [&](T old) { return old + value; });
}

inline unsigned atomicInc(unsigned* address, unsigned last, Site site = {}) {
  return update(address, site, [&](unsigned old) { return old >= last ? 0 : old + 1; });
}

inline unsigned atomicCAS(unsigned* address, unsigned expected, unsigned value, Site site = {}) {
  return update(address, site, [&](unsigned old) { return old == expected ? value : old; });
}

inline unsigned atomicExch(unsigned* address, unsigned value, Site site = {}) {
  return update(address, site, [&](unsigned) { return value; });
}

}  // namespace hx::cuda

// Last, because the standard library uses the name too.
#define __noinline__
