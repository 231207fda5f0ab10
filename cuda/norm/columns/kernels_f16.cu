#include "cuda/norm/columns/kernels.cuh"

namespace norma::gpu {
template struct ColumnKernels<F16, NormForward>;
template struct ColumnKernels<F16, NormBackward>;
}  // namespace norma::gpu
