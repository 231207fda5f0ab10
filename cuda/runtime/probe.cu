#include "cuda/runtime/context.hpp"

namespace norma::gpu {
namespace {
__global__ void probe() {}
}  // namespace

cudaError_t probe_code_version(int& version) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  version = attributes.ptxVersion;
  return status;
}

}  // namespace norma::gpu
