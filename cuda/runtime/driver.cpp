#include "cuda/runtime/driver.hpp"

#include <cuda.h>

#include <atomic>
#include <norma/device.hpp>
#include <vector>

#include "cuda/runtime/library.hpp"

namespace norma::gpu {
namespace {

const Library& driver() {
  static const auto* const library = new Library("CUDA", "libcuda.so.1", NORMA_TOOLKIT_LIBRARY_DIR);
  return *library;
}

void check_driver(CUresult status, const char* call) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(fmt::format("{}: out of memory", call));
  if (status != CUDA_SUCCESS) fail("{}: CUDA's driver gave error {}", call, static_cast<int>(status));
}

/// It is retained until the program ends.
CUcontext primary_context(int device) {
  static const auto get_device = driver().find<decltype(cuDeviceGet)>("cuDeviceGet");
  static const auto retain = driver().find<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  static auto* const contexts = new std::vector<std::atomic<CUcontext>>(device_count());
  CUcontext context = contexts->at(device);
  if (context != nullptr) return context;
  CUdevice handle = 0;
  check_driver(get_device(&handle, device), "cuDeviceGet");
  check_driver(retain(&context, handle), "cuDevicePrimaryCtxRetain");
  return (*contexts)[device] = context;
}

}  // namespace

void push_primary_context(int device) {
  static const auto push = driver().find<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  check_driver(push(primary_context(device)), "cuCtxPushCurrent");
}

void pop_context() noexcept {
  static const auto pop = driver().find<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");
  CUcontext popped = nullptr;
  pop(&popped);
}

bool is_in_green_context(cudaStream_t stream) {
  // Drivers and headers before CUDA 12.4 have no green contexts.
  static const auto get = driver().try_find<CUresult(CUstream, void**)>("cuStreamGetGreenCtx");
  void* green = nullptr;
  return get != nullptr && get(stream, &green) == CUDA_SUCCESS && green != nullptr;
}

}  // namespace norma::gpu
