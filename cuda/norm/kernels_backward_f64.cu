#include "cuda/norm/kernels.cuh"

namespace norma::gpu {
template struct NormKernels<double, NormBackward>;
}  // namespace norma::gpu
