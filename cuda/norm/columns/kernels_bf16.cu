#include "cuda/norm/columns/kernels.cuh"

namespace norma::gpu {
template struct ColumnKernels<BF16, NormForward>;
template struct ColumnKernels<BF16, NormBackward>;
}  // namespace norma::gpu
