#include "cuda/norm/rows/persistent_kernels.cuh"

namespace norma::gpu {
template struct PersistentKernels<float, NormForward>;
}  // namespace norma::gpu
