#pragma once

#include <cuda_runtime_api.h>

#include <new>
#include <string>
#include <vector>

#include "core/backend/allocator.hpp"
#include "core/backend/fault.hpp"
#include "core/backend/gemm.hpp"
#include "cuda/runtime/device_properties.hpp"

namespace norma::gpu {

using namespace backend;
class StreamTimeline;

/// Throws Error, or OutOfMemory, unless `status` is success.
NORMA_INTERNAL_API void check(cudaError_t status, const char* call);

/// Makes a device current for this thread while it lives. Nearly every call of the runtime needs one, because it would
/// otherwise create a context on whichever device is current.
class NORMA_INTERNAL_API DeviceScope {
 public:
  explicit DeviceScope(int device);
  /// For destructors. If the switch fails, the calls that follow do so too.
  DeviceScope(int device, std::nothrow_t /*tag*/);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  cudaError_t status_ = cudaSuccess;
  bool switched_ = false;
};

/// What Norma keeps for one GPU. It is never destroyed.
class NORMA_INTERNAL_API Context {
 public:
  /// Throws if there is no such GPU.
  static Context& of(int device);

  int device() const { return device_; }
  const std::string& name() const { return name_; }
  const DeviceProperties& properties() const { return properties_; }
  CachingAllocator& allocator() { return allocator_; }
  /// The calling thread's: that of its innermost StreamGuard on this device, else Norma's own.
  StreamTimeline& timeline() const;
  /// Where the calling thread's kernels note bad input. It is in host memory that the GPU can write.
  Fault* fault() const;

 private:
  explicit Context(int device);

  int device_;
  std::string name_;
  DeviceProperties properties_;
  std::shared_ptr<StreamTimeline> own_timeline_;
  CachingAllocator allocator_;
};

/// The place where one job is queued. The job's device is current while it lives.
class Queue {
 public:
  /// A workspace must hold what a dry run of the job has counted.
  explicit Queue(Context& context, Workspace workspace = {});
  /// A queue that launches nothing, and only counts the job's scratch.
  static Queue dry_run(Context& context, bool allows_cooperative);

  Context& context() const { return context_; }
  const DeviceProperties& properties() const { return context_.properties(); }
  cudaStream_t stream() const { return stream_; }
  /// Whether a cooperative launch on this stream has the whole GPU.
  bool allows_cooperative() const { return allows_cooperative_; }
  bool is_dry_run() const { return is_dry_run_; }
  /// Device memory for the work of this job, aligned to 16 bytes or more. Null for 0 bytes.
  template <class T>
  T* scratch(int64_t count) {
    return count == 0 ? nullptr : static_cast<T*>(take(count * sizeof(T)));
  }
  /// Lets a kernel have all the shared memory of a block.
  void allow_shared_memory(const void* kernel) const;
  /// The bytes of a workspace that the scratch so far takes up.
  std::size_t workspace_used() const { return workspace_used_; }

 private:
  Queue(Context& context, Workspace workspace, bool is_dry_run, bool allows_cooperative);
  void* take(std::size_t bytes);

  Context& context_;
  DeviceScope scope_;
  cudaStream_t stream_;
  Workspace workspace_;
  bool is_dry_run_, allows_cooperative_;
  std::size_t workspace_used_ = 0;
  std::vector<CachingAllocator::Handle> scratch_;
};

/// The architecture of the code that runs on the current device, as 10·major + minor.
cudaError_t probe_code_version(int& version);

}  // namespace norma::gpu
