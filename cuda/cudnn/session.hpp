#pragma once

#include <cudnn.h>

#include <mutex>

#include "cuda/runtime/context.hpp"
#include "cuda/runtime/library.hpp"
#include "cuda/runtime/timeline.hpp"

namespace norma::gpu::cudnn {

/// The loaded library, for a caller that has asked is_available().
const Library& library();

/// The function cudnn<name>, looked up once.
#define NORMA_CUDNN(name)                                                              \
  ([] {                                                                                \
    static const auto function = library().find<decltype(cudnn##name)>("cudnn" #name); \
    return function;                                                                   \
  }())

void check_cudnn(cudnnStatus_t status);

/// The device's handle, set to the queue's stream. Neither a handle nor a plan may be used by two threads at once, so
/// this holds a lock.
class Session {
 public:
  explicit Session(const Queue& queue);
  cudnnHandle_t handle() const { return handle_; }

 private:
  std::lock_guard<std::mutex> lock_;
  RelaxedCapture relaxed_;  // cuDNN may allocate, and load kernels
  cudnnHandle_t handle_;
};

}  // namespace norma::gpu::cudnn
