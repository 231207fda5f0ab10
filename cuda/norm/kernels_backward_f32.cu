#include "cuda/norm/kernels.cuh"

namespace norma::gpu {
template struct NormKernels<float, NormBackward>;
}  // namespace norma::gpu
