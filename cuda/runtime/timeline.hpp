#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>
#include <thread>

#include "core/backend/allocator.hpp"

namespace norma::gpu {

bool is_capturing(cudaStream_t stream);

/// The work on one stream, outside any capture: Norma's own stream, or a user's for the life of a StreamGuard.
class StreamTimeline final : public backend::Timeline, public std::enable_shared_from_this<StreamTimeline> {
 public:
  /// An unordered timeline is that of a user who orders streams without Norma's help.
  StreamTimeline(int device, cudaStream_t stream, bool is_ordered = true);
  ~StreamTimeline() override;
  StreamTimeline(const StreamTimeline&) = delete;
  StreamTimeline& operator=(const StreamTimeline&) = delete;

  int device() const { return device_; }
  cudaStream_t stream() const { return stream_; }
  bool is_ordered() const { return is_ordered_; }
  bool has_whole_gpu() const { return has_whole_gpu_; }
  /// Orders the work that follows after what is now in CUDA's legacy default stream, unless either is in a capture.
  void follow_default_stream();
  /// This timeline, or that of the capture which the stream is in.
  std::shared_ptr<Timeline> current();
  /// From here on the stream may be destroyed.
  void close() noexcept;

  bool is_capture() const override { return false; }
  bool can_precede(const Timeline* next) const override;
  void precede(Timeline& next) override;
  bool finished() const override;

 private:
  /// Most guards need none, and it takes as long to make as a launch. The caller holds the mutex.
  cudaEvent_t event();

  int device_;
  cudaStream_t stream_;
  bool is_ordered_;
  std::thread::id maker_ = std::this_thread::get_id();
  bool has_whole_gpu_ = true;
  cudaEvent_t event_ = nullptr;
  mutable std::mutex mutex_;
  bool closed_ = false;
  unsigned long long capture_id_ = 0;
  std::shared_ptr<Timeline> capture_;
};

/// While it lives, this thread may allocate and query although a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace norma::gpu
