#pragma once

#include <cuda_runtime_api.h>

#include <thread>

#include "tests/support/test.hpp"

namespace checks {

inline const TensorOptions kOnGpu{.device = Device::cuda()};

class UserStream {
 public:
  UserStream() { REQUIRE(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking) == cudaSuccess); }
  ~UserStream() { cudaStreamDestroy(stream_); }
  UserStream(const UserStream&) = delete;
  UserStream& operator=(const UserStream&) = delete;
  cudaStream_t get() const { return stream_; }

  /// Keeps the stream busy for a while, so that work which fails to wait for it runs first.
  void stall() const { stall(stream_); }
  static void stall(cudaStream_t stream) {
    const auto sleep = [](void* /*data*/) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
    REQUIRE(cudaLaunchHostFunc(stream, sleep, nullptr) == cudaSuccess);
  }

  /// In the strictest mode, where any work on another stream or any wait fails the capture.
  cudaGraph_t record(const std::function<void()>& body) const {
    REQUIRE(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal) == cudaSuccess);
    body();
    cudaGraph_t graph = nullptr;
    REQUIRE(cudaStreamEndCapture(stream_, &graph) == cudaSuccess);
    return graph;
  }

  cudaGraphExec_t capture(const std::function<void()>& body) const {
    cudaGraph_t graph = record(body);
    cudaGraphExec_t instance = nullptr;
    REQUIRE(cudaGraphInstantiate(&instance, graph, 0) == cudaSuccess);
    cudaGraphDestroy(graph);
    return instance;
  }

 private:
  cudaStream_t stream_ = nullptr;
};

}  // namespace checks
