// The few calls of CUDA's driver that its runtime has no form of. They may be used only if there is a GPU.
#pragma once

#include <cuda_runtime_api.h>

namespace norma::gpu {

/// Makes a device's primary context the thread's current one, until pop_context(). Going back with cudaSetDevice
/// would create a context, of some hundred megabytes, on a device that the thread has never used.
cudaError_t push_primary_context(int device);
void pop_context() noexcept;

/// Whether the stream belongs to a green context, which has only some of the GPU's SMs.
bool is_in_green_context(cudaStream_t stream);

}  // namespace norma::gpu
