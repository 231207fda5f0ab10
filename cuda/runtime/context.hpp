#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "core/backend/backend.hpp"
#include "cuda/runtime/facts.hpp"

namespace norma::gpu {

using namespace backend;
class StreamLane;

/// Throws Error, or OutOfMemory, unless `status` is success.
void check(cudaError_t status, const char* call);

/// Makes a device current for this thread while it lives.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int device_, previous_ = 0;
};

/// What Norma keeps for one GPU. It is never destroyed.
class Context {
 public:
  /// Throws if there is no such GPU.
  static Context& of(int device);

  int device() const { return device_; }
  const std::string& name() const { return name_; }
  const DeviceFacts& facts() const { return facts_; }
  CachingAllocator& allocator() { return allocator_; }
  /// The calling thread's: that of its innermost StreamGuard on this device, else Norma's own.
  StreamLane& lane() const;
  /// Where the calling thread's kernels note bad input. It is in host memory that the GPU can write.
  Fault* fault() const;

 private:
  explicit Context(int device);

  int device_;
  std::string name_;
  DeviceFacts facts_;
  std::shared_ptr<StreamLane> own_lane_;
  CachingAllocator allocator_;
};

/// The place where one job is queued. The job's device is current while it lives.
class Queue {
 public:
  explicit Queue(Context& context);

  Context& context() const { return context_; }
  const DeviceFacts& facts() const { return context_.facts(); }
  cudaStream_t stream() const { return stream_; }
  /// Device memory for the work of this job. Null for 0 bytes.
  template <class T>
  T* scratch(int64_t count) {
    if (count == 0) return nullptr;
    return static_cast<T*>(scratch_.emplace_back(context_.allocator().allocate(count * sizeof(T)))->data);
  }

 private:
  Context& context_;
  DeviceScope scope_;
  cudaStream_t stream_;
  std::vector<CachingAllocator::Handle> scratch_;
};

/// The architecture of the code that runs on the current device, as 10·major + minor.
cudaError_t probe_code_version(int& version);

}  // namespace norma::gpu
