// The seam between the operations and the devices. Nothing below it knows of tensors or the tape.
#pragma once

#include <span>
#include <string>

#include "core/backend/allocator.hpp"
#include "core/backend/generate.hpp"
#include "core/backend/index.hpp"
#include "core/backend/map.hpp"
#include "core/backend/norm.hpp"
#include "core/backend/reduce.hpp"
#include "core/backend/softmax.hpp"
#include "core/backend/update.hpp"

namespace norma::backend {

/// A row-major matrix, or the transpose of one.
struct Matrix {
  const void* data;
  bool transposed;
  int64_t pitch, batch_stride;
};

/// out[batch, m, n] = a[batch, m, k] · b[batch, k, n] + bias[n]. No size is zero, and each fits an int.
struct Product {
  DType dtype;
  int64_t batch, m, n, k;
  Matrix a, b;
  void* out;
  const void* bias = nullptr;
};

/// One device. A GPU queues each job on the calling thread's stream. Outputs are never empty.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual CachingAllocator& allocator() = 0;
  virtual void synchronize() = 0;
  /// The host's memory is free to change once this returns.
  virtual void upload(void* device, const void* host, std::size_t bytes) = 0;
  /// Waits for the device.
  virtual void download(void* host, const void* device, std::size_t bytes) = 0;

  virtual void map(const Map& job) = 0;
  virtual void reduce(const Reduce& job) = 0;
  virtual void gather(const Indexed& job) = 0;
  /// Adds `picked` into a table of the wide dtype, in the order of the indices. Skips indices out of range.
  virtual void scatter_add(const Indexed& job) = 0;
  virtual void softmax(const Softmax& job) = 0;
  virtual void multiply(const Product& job) = 0;
  virtual void generate(const Generate& job) = 0;
  virtual void update(const UpdateRule& rule, const double* lr, std::span<const UpdateTarget> targets) = 0;
  virtual void norm_forward(const NormForward& job) = 0;
  virtual void norm_backward(const NormBackward& job) = 0;
};

// Back ends live until the process ends, so that static tensors can be destroyed in any order.
Backend& cpu_backend();
/// From cuda/, or from no_cuda.cpp in a build without it. Throws if there is no such GPU.
Backend& cuda_backend(int index);

inline Backend& backend_of(Device device) { return device.is_cuda() ? cuda_backend(device.index()) : cpu_backend(); }

}  // namespace norma::backend
