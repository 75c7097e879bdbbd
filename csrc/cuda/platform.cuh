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

}  // namespace hx::cuda
