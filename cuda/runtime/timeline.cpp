#include "cuda/runtime/timeline.hpp"

#include <atomic>

#include "cuda/runtime/context.hpp"

namespace norma::gpu {
namespace {

/// The work of one graph. It can run again at any time, so its blocks are reserved until CUDA says that the graph
/// and all its instances are gone.
class CaptureTimeline final : public backend::Timeline {
 public:
  static std::shared_ptr<Timeline> attach_to(cudaGraph_t graph) {
    using Reference = std::shared_ptr<CaptureTimeline>;
    const auto destroyed = [](void* reference) {
      const std::unique_ptr<Reference> owned(static_cast<Reference*>(reference));
      (*owned)->graph_is_gone_ = true;
    };
    auto timeline = std::make_shared<CaptureTimeline>();
    cudaUserObject_t object = nullptr;
    check(cudaUserObjectCreate(&object, new Reference(timeline), destroyed, 1, cudaUserObjectNoDestructorSync),
          "cudaUserObjectCreate");
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "cudaGraphRetainUserObject");
    return timeline;
  }

  bool is_capture() const override { return true; }
  bool can_precede(const Timeline* /*next*/) const override { return graph_is_gone_; }
  void precede(Timeline& /*next*/) override {}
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

StreamTimeline::StreamTimeline(int device, cudaStream_t stream, bool is_ordered)
    : device_(device), stream_(stream), is_ordered_(is_ordered) {
  const DeviceScope scope(device_);
  has_whole_gpu_ = !is_in_green_context(stream);
}

cudaEvent_t StreamTimeline::event() {
  // A failure shows in the call that gets no event.
  if (event_ == nullptr) cudaEventCreateWithFlags(&event_, cudaEventDisableTiming);
  return event_;
}

StreamTimeline::~StreamTimeline() {
  if (event_ == nullptr) return;
  const DeviceScope scope(device_, std::nothrow);
  cudaEventDestroy(event_);
}

void StreamTimeline::follow_default_stream() {
  if (!is_ordered_) return;
  const DeviceScope scope(device_);
  const RelaxedCapture relaxed;
  // The default stream counts as capturing while any blocking stream is, and a query would end that capture.
  if (is_capturing(cudaStreamLegacy) || is_capturing(stream_)) return;
  if (cudaStreamQuery(cudaStreamLegacy) != cudaErrorNotReady) return;
  const std::lock_guard lock(mutex_);
  check(cudaEventRecord(event(), cudaStreamLegacy), "cudaEventRecord");
  check(cudaStreamWaitEvent(stream_, event_), "cudaStreamWaitEvent");
}

std::shared_ptr<backend::Timeline> StreamTimeline::current() {
  const DeviceScope scope(device_);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream_, &status, &id, &graph), "cudaStreamGetCaptureInfo");
  if (status != cudaStreamCaptureStatusActive) return shared_from_this();
  const std::lock_guard lock(mutex_);
  if (!capture_ || capture_id_ != id) capture_ = CaptureTimeline::attach_to(graph);
  capture_id_ = id;
  return capture_;
}

void StreamTimeline::close() noexcept {
  const DeviceScope scope(device_, std::nothrow);
  const std::lock_guard lock(mutex_);
  if (!is_capturing(stream_)) cudaEventRecord(event(), stream_);
  closed_ = true;
}

// An event cannot order work inside a capture with work outside it.
bool StreamTimeline::can_precede(const Timeline* next) const {
  if (next != nullptr && next->is_capture()) return false;
  const std::lock_guard lock(mutex_);
  if (closed_) return true;
  // This handle names another stream in each thread.
  if (stream_ == cudaStreamPerThread && std::this_thread::get_id() != maker_) return false;
  const DeviceScope scope(device_, std::nothrow);
  return !is_capturing(stream_);
}

void StreamTimeline::precede(Timeline& next) {
  const DeviceScope scope(device_);
  const std::lock_guard lock(mutex_);
  if (!closed_) check(cudaEventRecord(event(), stream_), "cudaEventRecord");
  check(cudaStreamWaitEvent(static_cast<StreamTimeline&>(next).stream_, event()), "cudaStreamWaitEvent");
}

bool StreamTimeline::finished() const {
  const std::lock_guard lock(mutex_);
  if (!closed_) return false;
  const DeviceScope scope(device_, std::nothrow);
  const RelaxedCapture relaxed;
  return event_ == nullptr || cudaEventQuery(event_) == cudaSuccess;
}

}  // namespace norma::gpu
