#include "cuda/norm/rows/kernels.cuh"

namespace norma::gpu {
template struct RowKernels<F16, NormForward>;
template struct RowKernels<F16, NormBackward>;
}  // namespace norma::gpu
