#include "cuda/norm/kernels.cuh"

template struct norma::gpu::NormKernels<float>;
