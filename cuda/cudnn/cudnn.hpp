// The jobs that go to cuDNN. Each returns false, having written nothing, if cuDNN is absent or has no engine for it.
#pragma once

#include "core/backend/attention.hpp"
#include "core/backend/convolution.hpp"
#include "cuda/runtime/context.hpp"

namespace norma::gpu::cudnn {

/// Loads cuDNN at the first call. It is false if that fails, if the build has no cuDNN, or with NORMA_NO_CUDNN set.
bool is_available();

bool attend(Queue& queue, const Attention& job);
bool convolve(Queue& queue, const Convolution& job);
bool pool(Queue& queue, const Windows& job);

}  // namespace norma::gpu::cudnn
