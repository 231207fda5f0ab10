#include "cuda/norm/kernels.cuh"

namespace norma::gpu {
template struct NormKernels<float, NormForward>;
}  // namespace norma::gpu
