#include "cuda/platform.cuh"

namespace hx::cuda {

// This module has a CUDA runtime of its own. It shares the driver's current context with torch's,
// so it follows torch's device guard, except on a thread that has no context yet.
Context context_for(int device, void* stream) {
  int current;
  check(cudaGetDevice(&current), "find the current device");
  if (current != device) check(cudaSetDevice(device), "select the device");
  Context context{stream, 0};
  check(cudaDeviceGetAttribute(&context.multiprocessors, cudaDevAttrMultiProcessorCount, device),
        "count the multiprocessors");
  return context;
}

}  // namespace hx::cuda
