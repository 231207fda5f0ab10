#include "cuda/runtime/timeline.hpp"

#include <atomic>

#include "cuda/runtime/context.hpp"

namespace norma::gpu {
namespace {

/// The work of one graph. It can run again at any time, so its blocks are reserved until CUDA says that the graph
/// and all its instances are gone.
class CaptureLane final : public backend::Lane {
 public:
  static std::shared_ptr<Lane> attach_to(cudaGraph_t graph) {
    using Reference = std::shared_ptr<CaptureLane>;
    const auto destroyed = [](void* reference) {
      const std::unique_ptr<Reference> owned(static_cast<Reference*>(reference));
      (*owned)->graph_is_gone_ = true;
    };
    auto lane = std::make_shared<CaptureLane>();
    cudaUserObject_t object = nullptr;
    check(cudaUserObjectCreate(&object, new Reference(lane), destroyed, 1, cudaUserObjectNoDestructorSync),
          "cudaUserObjectCreate");
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "cudaGraphRetainUserObject");
    return lane;
  }

  bool is_capture() const override { return true; }
  bool can_precede(const Lane* /*next*/) const override { return graph_is_gone_; }
  void precede(Lane& /*next*/) override {}
  bool finished() const override { return graph_is_gone_; }

 private:
  std::atomic<bool> graph_is_gone_ = false;
};

}  // namespace

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t error = cudaStreamIsCapturing(stream, &status);
  // Any other error, such as that of a kernel that has crashed, is left for the next call to report.
  return error == cudaSuccess ? status != cudaStreamCaptureStatusNone : error == cudaErrorStreamCaptureImplicit;
}

StreamLane::StreamLane(cudaStream_t stream) : stream_(stream) {
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreate");
}

StreamLane::~StreamLane() { cudaEventDestroy(event_); }

std::shared_ptr<backend::Lane> StreamLane::current() {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream_, &status, &id, &graph), "cudaStreamGetCaptureInfo");
  if (status != cudaStreamCaptureStatusActive) return shared_from_this();
  const std::lock_guard lock(mutex_);
  if (!capture_ || capture_id_ != id) capture_ = CaptureLane::attach_to(graph);
  capture_id_ = id;
  return capture_;
}

void StreamLane::close() noexcept {
  const std::lock_guard lock(mutex_);
  if (!is_capturing(stream_)) cudaEventRecord(event_, stream_);
  closed_ = true;
}

// An event cannot order work inside a capture with work outside it.
bool StreamLane::can_precede(const Lane* next) const {
  if (next != nullptr && next->is_capture()) return false;
  const std::lock_guard lock(mutex_);
  return closed_ || !is_capturing(stream_);
}

void StreamLane::precede(Lane& next) {
  const std::lock_guard lock(mutex_);
  if (!closed_) check(cudaEventRecord(event_, stream_), "cudaEventRecord");
  check(cudaStreamWaitEvent(static_cast<StreamLane&>(next).stream_, event_), "cudaStreamWaitEvent");
}

bool StreamLane::finished() const {
  const std::lock_guard lock(mutex_);
  if (!closed_) return false;
  const RelaxedCapture relaxed;
  return cudaEventQuery(event_) == cudaSuccess;
}

}  // namespace norma::gpu
