// Takes the place of nccl.cpp in a build without CUDA or without NCCL's header.
#include "core/base/fail.hpp"
#include "distributed/channel.hpp"

namespace norma::distributed {

Channel& nccl_channel(Device /*device*/) {
  fail("World: ranks on GPUs need NCCL, but this build of Norma has none; install it and build again, or use the CPU");
}

}  // namespace norma::distributed
