#include "cuda/norm/rows/kernels.cuh"
#include "cuda/norm/rows/persistent_kernels.cuh"

namespace norma::gpu {
template struct RowKernels<float, NormForward, F16>;
template struct RowKernels<float, NormBackward, F16>;
template struct PersistentKernels<float, F16>;
}  // namespace norma::gpu
