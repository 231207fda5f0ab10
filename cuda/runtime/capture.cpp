#include <exception>

#include "core/base/fail.hpp"
#include "cuda/runtime/jobs.hpp"

namespace norma::gpu {
namespace {

/// Captures on a stream of its own, because other threads may be using Norma's. Null if CUDA has given the capture up.
cudaGraph_t record_graph(Context& context, const std::function<void()>& body, std::exception_ptr& thrown) {
  int priority = 0;
  check(cudaStreamGetPriority(Queue(context).stream(), &priority), "cudaStreamGetPriority");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "cudaStreamCreate");
  const std::shared_ptr<CUstream_st> owner(stream, cudaStreamDestroy);
  const StreamGuard guard(stream);
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  try {
    body();
  } catch (...) {
    thrown = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) return graph;
  cudaGetLastError();
  return nullptr;
}

}  // namespace

std::function<void()> capture(Context& context, const std::function<void()>& body) {
  const DeviceScope scope(context.device());
  // A graph cannot take cached blocks, and none can be freed during a capture.
  context.allocator().empty_cache();
  std::exception_ptr thrown;
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph(record_graph(context, body, thrown),
                                                                       cudaGraphDestroy);
  if (!graph) {
    fail(
        "graph capture: got a CUDA call that ends a capture, such as a wait for the device, but a graph needs work on "
        "its stream alone");
  }
  cudaGraphExec_t instance = nullptr;
  // Each kernel keeps the priority of the stream that it was captured on, which is high for NCCL's.
  check(cudaGraphInstantiate(&instance, graph.get(), cudaGraphInstantiateFlagUseNodePriority), "cudaGraphInstantiate");
  const auto destroy = [&context](cudaGraphExec_t ended) {
    const DeviceScope on_device(context.device(), std::nothrow);
    cudaGraphExecDestroy(ended);
  };
  std::function<void()> launch = [&context, owner = std::shared_ptr<CUgraphExec_st>(instance, destroy)] {
    const Queue queue(context);
    check(cudaGraphLaunch(owner.get(), queue.stream()), "cudaGraphLaunch");
  };
  // Also after a throw: the host's state has moved on as if the work before it was done.
  launch();
  if (thrown) std::rethrow_exception(thrown);
  return launch;
}

}  // namespace norma::gpu
