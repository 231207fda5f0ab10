#include "cuda/norm/rows/kernels.cuh"

namespace norma::gpu {
template struct RowKernels<double, NormForward>;
template struct RowKernels<double, NormBackward>;
}  // namespace norma::gpu
