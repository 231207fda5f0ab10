// Devices, their memory, and CUDA streams.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <norma/export.hpp>
#include <string>
#include <string_view>

namespace norma {

/// Names the CPU or one GPU.
class NORMA_API Device {
 public:
  /// The CPU.
  Device() = default;
  /// The CPU.
  static Device cpu() { return {}; }
  /// The GPU with this CUDA index. Whether it exists is checked at its first use.
  static Device cuda(int index = 0);
  /// The first GPU if there is one, and otherwise the CPU.
  static Device best();
  /// Reads "cpu", "cuda", "cuda:N" or "auto", which means `best()`. Throws Error for any other text.
  static Device parse(std::string_view text);

  /// Whether this is a GPU.
  bool is_cuda() const { return gpu_ >= 0; }
  /// The GPU's CUDA index, or 0 for the CPU.
  int index() const { return is_cuda() ? gpu_ : 0; }
  /// Whether both name the same device.
  bool operator==(const Device&) const = default;

 private:
  int gpu_ = -1;
};

/// Prints "cpu" or "cuda:N".
NORMA_API std::ostream& operator<<(std::ostream& out, Device device);

/// The hardware behind a device, such as "NVIDIA H100 80GB HBM3" or "AVX2, 8 threads".
NORMA_API std::string device_name(Device device);

/// Waits for this thread's work on the device. Throws Error if a kernel found bad input, such as an index that is out
/// of range.
NORMA_API void synchronize(Device device);

/// The memory of one device's caching allocator, in bytes.
struct MemoryStats {
  std::int64_t in_use;    ///< The memory that is in use now.
  std::int64_t peak;      ///< The most that has been in use since the start or `reset_peak_memory`.
  std::int64_t reserved;  ///< The memory taken from the system, which includes the cache.
};

/// Reads the counters of the device's allocator.
NORMA_API MemoryStats memory_stats(Device device);

/// Sets the device's `peak` to its `in_use`.
NORMA_API void reset_peak_memory(Device device);
/// Gives the cached memory that no tensor holds back to the system.
NORMA_API void empty_cache(Device device);

namespace gpu {  // not `cuda`, which would clash with NVIDIA's ::cuda

/// The number of GPUs. It is 0 on a machine with no driver, and in a build without CUDA.
NORMA_API int device_count();

/// Lets the f32 matrix products of all threads round their inputs to tf32, on GPUs from sm_80 on. It is off by default.
NORMA_API void allow_tf32(bool on);

/// The `cudaStream_t` that this thread's work on the GPU `device` goes to. Launch your own kernels on it.
NORMA_API void* current_stream(Device device);

/// While a StreamGuard lives, this thread's work on the current CUDA device goes to the caller's stream. That stream
/// first waits for the work before the guard, and the work after the guard waits for it. A stream that is being
/// captured is not ordered in this way, so synchronize before the capture begins.
class NORMA_API StreamGuard {
 public:
  /// `stream` is a `cudaStream_t`. Throws Error in a build without CUDA.
  [[nodiscard]] explicit StreamGuard(void* stream);
  /// Selects the constructor below.
  struct Unordered {};
  /// For an engine that orders its streams itself, and calls `norma::kernels` on its own memory. The stream waits for
  /// no other, not even for the default stream, and none waits for it. As such an engine never calls `synchronize`,
  /// this constructor throws the Error of bad input that an earlier kernel of this thread has found.
  [[nodiscard]] StreamGuard(void* stream, Unordered tag);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
};

}  // namespace gpu
}  // namespace norma
