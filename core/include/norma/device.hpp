#pragma once

#include <cstdint>
#include <iosfwd>
#include <norma/export.hpp>
#include <string>
#include <string_view>

namespace norma {

class NORMA_API Device {
 public:
  Device() = default;  // the CPU
  static Device cpu() { return {}; }
  /// Names a GPU. Whether it exists is checked at its first use.
  static Device cuda(int index = 0);
  /// The first GPU, else the CPU.
  static Device best();
  /// Reads "cpu", "cuda", "cuda:1" or "auto".
  static Device parse(std::string_view text);

  bool is_cuda() const { return gpu_ >= 0; }
  int index() const { return is_cuda() ? gpu_ : 0; }
  bool operator==(const Device&) const = default;

 private:
  int gpu_ = -1;
};

NORMA_API std::ostream& operator<<(std::ostream& out, Device device);

/// The hardware behind a device, such as "NVIDIA H100 80GB HBM3" or "AVX2, 8 threads".
NORMA_API std::string device_name(Device device);

/// Waits for this thread's work on the device, and throws if a kernel found bad input.
NORMA_API void synchronize(Device device);

/// Bytes of tensor memory: held by tensors now, the most that they have held, and taken from the system.
struct MemoryStats {
  std::int64_t in_use, peak, reserved;
};
NORMA_API MemoryStats memory_stats(Device device);
NORMA_API void reset_peak_memory(Device device);
/// Gives the cached memory that no tensor holds back to the system.
NORMA_API void empty_cache(Device device);

namespace gpu {  // not `cuda`, which would clash with NVIDIA's ::cuda

/// 0 with no driver, no GPU or a build without CUDA.
NORMA_API int device_count();
/// Lets f32 matrix products round their inputs to tf32. Off by default.
NORMA_API void allow_tf32(bool on);
/// The cudaStream_t that this thread's work on `device` goes to, for users' own kernels.
NORMA_API void* current_stream(Device device);

/// While it lives, this thread's work on the current CUDA device goes to the caller's cudaStream_t.
/// That stream first waits for the work before the guard, and the work after the guard waits for it.
/// A stream that is being captured is left unordered: synchronize before the capture begins.
class NORMA_API StreamGuard {
 public:
  [[nodiscard]] explicit StreamGuard(void* stream);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
};

}  // namespace gpu
}  // namespace norma
