#include "cuda/norm/rows/persistent_kernels.cuh"

namespace norma::gpu {
template struct PersistentKernels<double, NormBackward>;
}  // namespace norma::gpu
