#include "cuda/norm/kernels.cuh"

namespace norma::gpu {
template struct NormKernels<F16, NormForward>;
}  // namespace norma::gpu
