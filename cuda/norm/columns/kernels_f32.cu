#include "cuda/norm/columns/kernels.cuh"

namespace norma::gpu {
template struct ColumnKernels<float, NormForward>;
template struct ColumnKernels<float, NormBackward>;
}  // namespace norma::gpu
