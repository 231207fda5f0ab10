#include "cuda/norm/rows/persistent_kernels.cuh"

namespace norma::gpu {
template struct PersistentKernels<F16>;
}  // namespace norma::gpu
