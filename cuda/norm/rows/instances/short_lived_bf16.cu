#include "cuda/norm/rows/kernels.cuh"

namespace norma::gpu {
template struct RowKernels<BF16, NormForward>;
template struct RowKernels<BF16, NormBackward>;
}  // namespace norma::gpu
