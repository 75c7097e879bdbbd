// From a torch device to the stream that the CUDA kernels run on.
#pragma once

#include "stable_tensor.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include "cuda/kernels.h"

namespace hx {

// Looked up when first needed, so that the module builds against, and loads beside, a torch that
// has no CUDA.
inline void* current_cuda_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const Getter get = [] {
    void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* const symbol =
        dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
    STD_TORCH_CHECK(symbol,
                    "expected torch's CUDA library to be loaded, but found no stream getter");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream;
  TORCH_ERROR_CODE_CHECK(get(device, &stream));
  return stream;
}

// Makes a device the current one for as long as it lives.
class CudaDevice {
  const int32_t index_;
  const torch::stable::accelerator::DeviceGuard guard_{index_};

 public:
  explicit CudaDevice(int index) : index_(index) {}

  cuda::Context context() const { return cuda::context_for(index_, current_cuda_stream(index_)); }
};

}  // namespace hx
