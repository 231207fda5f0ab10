#include <algorithm>
#include <optional>

#include "cuda/runtime/context.hpp"
#include "tests/bench/clock.hpp"

namespace bench {
namespace {

using norma::gpu::check;

template <bool TwoInputs>
__global__ void stream_kernel(const uint4* a, const uint4* b, uint4* out, std::int64_t count) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const uint4 x = a[i];
  const uint4 y = TwoInputs ? b[i] : uint4{1, 1, 1, 1};
  out[i] = {x.x ^ y.x, x.y ^ y.y, x.z ^ y.z, x.w ^ y.w};
}

class GpuClock final : public Clock {
 public:
  explicit GpuClock(int device) {
    check(cudaSetDevice(device), "cudaSetDevice");
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
    check(cudaEventCreate(&start_), "cudaEventCreate");
    check(cudaEventCreate(&end_), "cudaEventCreate");
    guard_.emplace(stream_);
  }

  double time(const std::function<void()>& prepare, const std::function<void()>& body, int rounds) override {
    prepare();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t instance = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "cudaStreamBeginCapture");
    body();
    check(cudaStreamEndCapture(stream_, &graph), "cudaStreamEndCapture");
    check(cudaGraphInstantiate(&instance, graph, 0), "cudaGraphInstantiate");
    std::vector<double> times;
    for (int round = -rounds / 4 - 1; round < rounds; ++round) {
      cudaEventRecord(start_, stream_);
      check(cudaGraphLaunch(instance, stream_), "cudaGraphLaunch");
      cudaEventRecord(end_, stream_);
      check(cudaEventSynchronize(end_), "a replay");
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start_, end_), "cudaEventElapsedTime");
      if (round >= 0) times.push_back(milliseconds * 1000.0);
    }
    cudaGraphExecDestroy(instance);
    cudaGraphDestroy(graph);
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

  void stream(const norma::Tensor& a, const norma::Tensor& b, const norma::Tensor& out) override {
    const auto words = [](const norma::Tensor& t) { return t.defined() ? static_cast<uint4*>(t.data_ptr()) : nullptr; };
    const std::int64_t count = a.numel() * size_of(a.dtype()) / 16;
    const auto kernel = b.defined() ? stream_kernel<true> : stream_kernel<false>;
    kernel<<<static_cast<unsigned>(count / 256 + 1), 256, 0, stream_>>>(words(a), words(b), words(out), count);
    check(cudaGetLastError(), "stream");
  }

 private:
  cudaStream_t stream_ = nullptr;
  cudaEvent_t start_ = nullptr, end_ = nullptr;
  std::optional<norma::gpu::StreamGuard> guard_;
};

}  // namespace

std::unique_ptr<Clock> gpu_clock(int device) { return std::make_unique<GpuClock>(device); }

}  // namespace bench
