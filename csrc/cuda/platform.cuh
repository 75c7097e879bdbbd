// All that the kernels need of CUDA besides its built-in names. tests/native/emulated has a file
// of the same name, under which they run on the CPU.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/elements.h"
#include "cuda/kernels.h"

namespace hx::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status) + " (" + cudaGetErrorName(status) + ")");
}

template <class Params>
void launch(const Context& context, void (*kernel)(Params), dim3 blocks, int threads,
            size_t shared_bytes, Params params) {
  void* arguments[] = {&params};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, dim3(threads), arguments,
                         shared_bytes, static_cast<cudaStream_t>(context.stream)),
        "launch a kernel");
}

template <class T>
__device__ __forceinline__ T& shared_memory() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<T*>(memory);
}

__device__ __forceinline__ void prefetch(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ float widen(Float16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
  return value;
}

// Two float16 in a word.
__device__ __forceinline__ uint32_t half2_abs(uint32_t a) {
  asm("abs.f16x2 %0, %0;" : "+r"(a));
  return a;
}

__device__ __forceinline__ uint32_t half2_add(uint32_t a, uint32_t b) {
  asm("add.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Adds 1 to each half of `count` where the magnitude of `a` is below `limit`.
__device__ __forceinline__ uint32_t half2_count_below(uint32_t count, uint32_t a, uint32_t limit) {
  uint32_t ones;
  asm("set.lt.f16x2.f16x2 %0, %1, %2;" : "=r"(ones) : "r"(half2_abs(a)), "r"(limit));
  return half2_add(count, ones);
}

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ uint32_t half2_min(uint32_t a, uint32_t b) {
  asm("min.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ __forceinline__ uint32_t half2_max(uint32_t a, uint32_t b) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
#else
// In each half, `yes` where a < b, and otherwise `no`.
__device__ __forceinline__ uint32_t half2_pick(uint32_t a, uint32_t b, uint32_t yes, uint32_t no) {
  uint32_t less;
  asm("set.lt.u32.f16x2 %0, %1, %2;" : "=r"(less) : "r"(a), "r"(b));
  return (yes & less) | (no & ~less);
}

__device__ __forceinline__ uint32_t half2_min(uint32_t a, uint32_t b) {
  return half2_pick(a, b, a, b);
}

__device__ __forceinline__ uint32_t half2_max(uint32_t a, uint32_t b) {
  return half2_pick(a, b, b, a);
}
#endif

}  // namespace hx::cuda
