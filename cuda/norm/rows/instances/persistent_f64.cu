#include "cuda/norm/rows/persistent_kernels.cuh"

namespace norma::gpu {
template struct PersistentKernels<double>;
}  // namespace norma::gpu
