#include "cuda/norm/kernels.cuh"

namespace norma::gpu {
template struct NormKernels<BF16, NormBackward>;
}  // namespace norma::gpu
