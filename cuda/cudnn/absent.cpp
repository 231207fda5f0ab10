// For a build that has not found the headers of cuDNN and its frontend.
#include "cuda/cudnn/cudnn.hpp"

namespace norma::gpu::cudnn {

int version() { return 0; }
bool attend(Queue& /*queue*/, const Attention& /*job*/) { return false; }
bool convolve(Queue& /*queue*/, const Convolution& /*job*/) { return false; }

}  // namespace norma::gpu::cudnn
