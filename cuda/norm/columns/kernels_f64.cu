#include "cuda/norm/columns/kernels.cuh"

namespace norma::gpu {
template struct ColumnKernels<double, NormForward>;
template struct ColumnKernels<double, NormBackward>;
}  // namespace norma::gpu
