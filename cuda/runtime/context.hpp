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
  /// It launches nothing, and only counts the job's scratch, which a workspace must hold.
  struct DryRun {
    bool allows_cooperative;
  };
  explicit Queue(Context& context, Workspace workspace = {}, std::optional<DryRun> dry_run = {});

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
  void* take(std::size_t bytes);

  Context& context_;
  DeviceScope scope_;
  cudaStream_t stream_;
  Workspace workspace_;
  bool is_dry_run_, allows_cooperative_;
  std::size_t workspace_used_ = 0;
  std::vector<CachingAllocator::Handle> scratch_;
};

/// Makes a device's primary context the thread's current one, until pop_context(). Going back with cudaSetDevice
/// would create a context, of some hundred megabytes, on a device that the thread has never used.
cudaError_t push_primary_context(int device);
void pop_context() noexcept;
/// Whether the stream belongs to a green context, which has only some of the GPU's SMs.
bool is_in_green_context(cudaStream_t stream);
/// The architecture of the code that runs on the current device, as 10·major + minor.
cudaError_t probe_code_version(int& version);

}  // namespace norma::gpu
