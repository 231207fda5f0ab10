// The seam between the operations and the devices. Nothing below it knows of tensors or the tape.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "core/backend/allocator.hpp"
#include "core/backend/attention.hpp"
#include "core/backend/clip.hpp"
#include "core/backend/convolution.hpp"
#include "core/backend/dropout.hpp"
#include "core/backend/gemm.hpp"
#include "core/backend/generate.hpp"
#include "core/backend/index.hpp"
#include "core/backend/map.hpp"
#include "core/backend/norm_job.hpp"
#include "core/backend/pairs.hpp"
#include "core/backend/reduce.hpp"
#include "core/backend/scan.hpp"
#include "core/backend/softmax.hpp"
#include "core/backend/sort.hpp"
#include "core/backend/update.hpp"
#include "core/backend/window.hpp"

namespace norma::backend {

/// One device. A GPU queues each job on the calling thread's stream. Outputs are never empty.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual CachingAllocator& allocator() = 0;
  virtual void synchronize() {}
  /// The host's memory is free to change once this returns.
  virtual void upload(void* device, const void* host, std::size_t bytes) = 0;
  /// Waits for the device.
  virtual void download(void* host, const void* device, std::size_t bytes) = 0;
  /// Orders this thread's later jobs after the work that plain CUDA calls, such as cudaMemcpy, have left running.
  virtual void follow_default_stream() {}
  /// Whether this thread's jobs now go into a graph, and do not run yet.
  virtual bool is_capturing() { return false; }
  /// Does the work that `body` queues, or that it had queued when it threw. Returns a function that does it again.
  virtual std::function<void()> capture(const std::function<void()>& body) { return body(), body; }

  virtual void map(const Map& job) = 0;
  virtual void reduce(const Reduce& job) = 0;
  /// Returns false, having written nothing, if no kernel does both parts of the job.
  virtual bool sum_slopes(const SlopeSums& /*job*/) { return false; }
  virtual void scan(const Scan& job) = 0;
  virtual void sort(const Sort& job) = 0;
  virtual void gather(const Indexed& job) = 0;
  /// Adds `picked` into a table of the wide dtype, in a fixed order. Skips indices out of range.
  virtual void scatter_add(const Indexed& job) = 0;
  virtual void softmax(const Softmax& job) = 0;
  virtual void window_op(const Windows& job) = 0;
  // These go to the device's library, and note its name as the path. They return false, having written nothing, if
  // there is no library or it has no kernel for the job.
  virtual bool convolve(const Convolution& job) = 0;
  virtual bool attend(const Attention& /*job*/) { return false; }
  /// Whether `attend` is known to be right for all the passes of such a call.
  virtual bool fuses(const AttentionKind& /*kind*/) { return false; }
  /// Returns false, having written nothing, if the caller is to compose the job from element-wise operations.
  virtual bool pairs(const Pairs& /*job*/) { return false; }
  /// One product, or two of one dtype and of the same sizes in another order, which may run side by side.
  virtual void gemm(std::span<const Gemm> jobs) = 0;
  /// Also writes the result's `gelu_tanh`. Returns false, having written nothing, if no kernel does both.
  virtual bool gemm_with_gelu(const Gemm& /*job*/, Array /*activated*/) { return false; }
  /// Whether a 16-bit product of these sizes, in any order of m, n and k, takes f32 operands and rounds them itself.
  virtual bool rounds_operands(const GemmSizes& /*sizes*/) const { return false; }
  /// Whether the job may have `adds`.
  virtual bool adds_to_result(const Gemm& job) const = 0;
  virtual void generate(const Generate& job) = 0;
  virtual void dropout(const Dropout& job) = 0;
  virtual void clip(const Clip& job) = 0;
  virtual void update(const UpdateRule& rule, const double* lr, std::span<const UpdateTarget> targets) = 0;
  /// False, with nothing done, if the device does not fuse the job's steps. One that fuses a forward pass also fuses
  /// its backward pass.
  virtual bool norm(const NormJob& job, Workspace workspace) = 0;
  /// The bytes that the job's Workspace needs. Its pointers are not followed.
  virtual int64_t workspace_bytes(const NormJob& /*job*/) { return 0; }
};

// Back ends live until the process ends, so that static tensors can be destroyed in any order.
NORMA_INTERNAL_API Backend& cpu_backend();
/// From cuda/, or from no_cuda.cpp in a build without it. Throws if there is no such GPU.
NORMA_INTERNAL_API Backend& cuda_backend(int index);

inline Backend& backend_of(Device device) { return device.is_cuda() ? cuda_backend(device.index()) : cpu_backend(); }

}  // namespace norma::backend
