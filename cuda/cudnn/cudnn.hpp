// The jobs that go to cuDNN. Each returns false, having written nothing, if cuDNN is absent or has no engine for it.
#pragma once

#include "core/backend/attention.hpp"
#include "core/backend/convolution.hpp"
#include "cuda/runtime/context.hpp"

namespace norma::gpu::cudnn {

/// Loads cuDNN at the first call, and returns a number such as 91900 for 9.19.0. It is 0 if that fails, if the build
/// has no cuDNN, or with NORMA_NO_CUDNN set.
int version();

bool attend(Queue& queue, const Attention& job);
bool convolve(Queue& queue, const Convolution& job);

}  // namespace norma::gpu::cudnn
