// A GPU's channel.
#include <nccl.h>

#include <algorithm>
#include <map>

#include "core/base/fail.hpp"
#include "cuda/runtime/context.hpp"
#include "cuda/runtime/library.hpp"
#include "distributed/channel.hpp"
#include "distributed/job.hpp"

namespace norma::distributed {
namespace {

/// The functions that are used, all looked up before any rank starts to wait for another.
class Nccl {
  template <class Function>
  void find(Function*& function, const char* name) const {
    function = library_.find<Function>(name);
  }

  gpu::Library library_{"World", fmt::format("libnccl.so.{}", NCCL_MAJOR), NORMA_NCCL_LIBRARY_DIR};
  decltype(&ncclGetErrorString) error_string_;

 public:
  Nccl() {
    find(error_string_, "ncclGetErrorString");
    find(get_unique_id, "ncclGetUniqueId");
    find(init_rank, "ncclCommInitRank");
    find(all_reduce, "ncclAllReduce");
    find(broadcast, "ncclBroadcast");
  }
  void check(ncclResult_t result, const char* op) const {
    if (result != ncclSuccess) fail("{}: NCCL says: {}", op, error_string_(result));
  }

  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRank) init_rank;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclBroadcast) broadcast;
};

ncclDataType_t nccl_type(DType dtype) {
  if (!is_floating(dtype)) return ncclInt64;
  return dtype == DType::f64 ? ncclFloat64 : ncclFloat32;
}

/// NCCL refuses this too, but names no cause. Indices do not tell: a launcher may show each rank other GPUs.
void refuse_shared_gpus(const Job& job, Device device) {
  cudaDeviceProp properties{};
  gpu::check(cudaGetDeviceProperties(&properties, device.index()), "cudaGetDeviceProperties");
  const std::vector<std::string> gpus = job.gather("World", {properties.uuid.bytes, sizeof properties.uuid.bytes});
  for (int rank = 0; rank < job.size(); ++rank) {
    const auto first = std::find(gpus.begin(), gpus.end(), gpus[rank]) - gpus.begin();
    if (first == rank) continue;
    fail("World: ranks {} and {} have the same GPU, but each needs its own; start fewer ranks, or use the CPU", first,
         rank);
  }
}

/// Works on a stream of its own, which events tie to the thread's. In a capture, they make it a branch of the graph.
class NcclChannel final : public Channel {
 public:
  explicit NcclChannel(Device device) : device_(device) {
    const Job& job = Job::get();
    const gpu::DeviceScope scope(device.index());
    refuse_shared_gpus(job, device);
    // The highest priority, so that a bucket need not wait for the rest of the backward pass.
    int lowest = 0, highest = 0;
    gpu::check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    gpu::check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest), "cudaStreamCreate");
    gpu::check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreate");

    ncclUniqueId id = {};
    if (job.rank() == 0) nccl_.check(nccl_.get_unique_id(&id), "World");
    job.gather("World", {id.internal, sizeof id.internal})[0].copy(id.internal, sizeof id.internal);
    nccl_.check(nccl_.init_rank(&ranks_, job.size(), id, job.rank()), "World");
  }

  void sum(backend::Array array, std::int64_t count) override {
    const gpu::DeviceScope scope(device_.index());
    nccl_.check(nccl_.all_reduce(array.data, array.data, count, nccl_type(array.dtype), ncclSum, ranks_, fork()),
                "all_reduce");
  }

  void broadcast(void* data, std::int64_t bytes, int root) override {
    const gpu::DeviceScope scope(device_.index());
    nccl_.check(nccl_.broadcast(data, data, bytes, ncclUint8, root, ranks_, fork()), "broadcast");
  }

  void join() override {
    // A capture cannot wait for a stream that it has not forked.
    if (!std::exchange(forked_, false)) return;
    const gpu::DeviceScope scope(device_.index());
    order(stream_, threads_stream());
  }

 private:
  cudaStream_t threads_stream() const { return static_cast<cudaStream_t>(gpu::current_stream(device_)); }

  void order(cudaStream_t first, cudaStream_t then) const {
    gpu::check(cudaEventRecord(event_, first), "cudaEventRecord");
    gpu::check(cudaStreamWaitEvent(then, event_), "cudaStreamWaitEvent");
  }

  cudaStream_t fork() {
    order(threads_stream(), stream_);
    forked_ = true;
    return stream_;
  }

  Nccl nccl_;
  Device device_;
  ncclComm_t ranks_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  bool forked_ = false;
};

}  // namespace

// A communicator is never destroyed: that would wait for each graph that uses it, and a static one outlives it.
Channel& nccl_channel(Device device) {
  static auto* const channels = new std::map<int, NcclChannel>;
  return channels->try_emplace(device.index(), device).first->second;
}

}  // namespace norma::distributed
