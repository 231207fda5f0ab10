#include "cuda/norm/rows/kernels.cuh"

namespace norma::gpu {
template struct RowKernels<float, NormForward>;
template struct RowKernels<float, NormBackward>;
}  // namespace norma::gpu
