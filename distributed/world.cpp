#include <algorithm>
#include <cstdlib>
#include <exception>
#include <norma/distributed.hpp>

#include "core/base/trace.hpp"
#include "core/tensor/unloaded.hpp"
#include "distributed/channel.hpp"
#include "distributed/job.hpp"

namespace norma::distributed {
namespace {

/// Lets `send` change a contiguous form of `tensor` in `dtype`, and brings the result back.
template <class Send>
void exchange(Channel& channel, Tensor tensor, DType dtype, const Send& send) {
  if (tensor.numel() == 0) return;
  const Tensor packed = detail::packed(tensor, dtype);
  send(detail::array_of(packed));
  channel.join();
  ++packed.impl().storage->version;
  if (&packed.impl() != &tensor.impl()) tensor.copy_from(packed);
}

/// Only for the CPU: the replay of a Graph runs no host code, and a GPU's steps should not wait for other hosts.
void agree_on(std::string_view op, const Tensor& tensor, std::string_view more = {}) {
  if (!tensor.device().is_cuda()) Job::get().agree(op, fmt::format("of {} {}{}", tensor.dtype(), tensor.shape(), more));
}

}  // namespace

World::World(Device device) : device_(device), exceptions_at_start_(std::uncaught_exceptions()) {
  Job& job = Job::get();
  job.set_failed(true);  // if this throws
  job.agree("World", device.is_cuda() ? "on a GPU" : "on the CPU");
  if (device.is_cuda()) {
    // A launcher may show each rank one GPU alone.
    if (device.index() < gpu::device_count())
      device_ = Device::cuda((device.index() + job.local_rank()) % gpu::device_count());
    backend::backend_of(device_);  // throws if there is no such GPU
    if (job.size() > 1 || std::getenv("NORMA_FORCE_NCCL") != nullptr) gpu_channel_ = &nccl_channel(device_);
  }
  job.set_failed(false);
}

World::~World() {
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    Job::get().set_failed(true);
    return;
  }
  try {
    // Other ranks need this one's queued work.
    if (gpu_channel_ != nullptr) synchronize(device_);
  } catch (const Error& error) {
    fmt::print(stderr, "World: rank {}: {}\n", rank(), error.what());
    Job::get().set_failed(true);
  }
}

int World::rank() const { return Job::get().rank(); }
int World::size() const { return Job::get().size(); }

Share World::share(std::int64_t count) const {
  if (count < 0) fail("share: got a count of {}, but needs 0 or more", count);
  const auto start = [&](std::int64_t rank) { return count / size() * rank + std::min(rank, count % size()); };
  Share share{start(rank()), start(rank() + 1)};
  if (count > 0) share.weight = static_cast<double>(share.size()) / static_cast<double>(count);
  return share;
}

Channel* World::channel(std::string_view op, Device device) const {
  if (!device.is_cuda()) return size() > 1 ? &mpi_channel() : nullptr;
  if (device != device_) fail("{}: got a tensor on {}, but this rank's World is on {}", op, device, device_);
  return gpu_channel_;
}

void World::broadcast(const Tensor& tensor, int root) const {
  const backend::Trace trace("broadcast");
  detail::require_defined("broadcast", "the tensor", tensor);
  if (root < 0 || root >= size()) fail("broadcast: got root {}, but needs a rank in [0, {})", root, size());
  Channel* carrier = channel("broadcast", tensor.device());
  if (carrier == nullptr) return;
  agree_on("broadcast", tensor, fmt::format(" from rank {}", root));
  if (rank() != root && is_unloaded(*tensor.impl().storage)) Tensor(tensor).fill(0);  // the root loads it
  exchange(*carrier, tensor, tensor.dtype(),
           [&](backend::Array array) { carrier->broadcast(array.data, tensor.numel() * size_of(array.dtype), root); });
}

void World::all_reduce(const Tensor& tensor) const {
  const backend::Trace trace("all_reduce");
  detail::require_defined("all_reduce", "the tensor", tensor);
  Channel* carrier = channel("all_reduce", tensor.device());
  if (carrier == nullptr) return;
  agree_on("all_reduce", tensor);
  exchange(*carrier, tensor, backend::wide_dtype(tensor.dtype()),
           [&](backend::Array array) { carrier->sum(array, tensor.numel()); });
}

void World::barrier() const { Job::get().agree("barrier"); }

}  // namespace norma::distributed
