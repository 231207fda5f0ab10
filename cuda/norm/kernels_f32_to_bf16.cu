#include "cuda/norm/kernels.cuh"

namespace norma::gpu {
template NormKernel<NormForward, RowPlan> NormKernels<float, NormForward, BF16>::find(const NormForward&,
                                                                                      const RowPlan&);
template NormKernel<NormBackward, RowPlan> NormKernels<float, NormBackward, BF16>::find(const NormBackward&,
                                                                                        const RowPlan&);
}  // namespace norma::gpu
