#include "cuda/norm/rows/kernels.cuh"
#include "cuda/norm/rows/persistent_kernels.cuh"

namespace norma::gpu {
template struct RowKernels<float, NormForward, BF16>;
template struct RowKernels<float, NormBackward, BF16>;
template struct PersistentKernels<float, BF16>;
}  // namespace norma::gpu
