#include "cuda/norm/kernels.cuh"

namespace norma::gpu {
template struct NormKernels<double, NormForward>;
}  // namespace norma::gpu
