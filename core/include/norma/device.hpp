#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace norma {

class Device {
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

std::ostream& operator<<(std::ostream& out, Device device);

/// The hardware behind a device, such as "NVIDIA H100 80GB HBM3" or "AVX2, 8 threads".
std::string device_name(Device device);

/// Waits for this thread's work on the device, and throws if a kernel found bad input.
void synchronize(Device device);

/// Bytes of tensor memory: held by tensors now, the most that they have held, and taken from the system.
struct MemoryStats {
  std::int64_t in_use, peak, reserved;
};
MemoryStats memory_stats(Device device);
void reset_peak_memory(Device device);
/// Gives the cached memory that no tensor holds back to the system.
void empty_cache(Device device);

namespace gpu {  // not `cuda`, which would clash with NVIDIA's ::cuda

/// 0 with no driver, no GPU or a build without CUDA.
int device_count();
/// Lets f32 matrix products round their inputs to tf32. Off by default.
void allow_tf32(bool on);
/// The cudaStream_t that this thread's work on `device` goes to, for users' own kernels.
void* current_stream(Device device);

/// While it lives, this thread's work on the current CUDA device goes to the caller's cudaStream_t.
/// That stream first waits for the work before the guard, and the work after the guard waits for it.
/// A stream that is being captured is left unordered: synchronize before the capture begins.
class StreamGuard {
 public:
  [[nodiscard]] explicit StreamGuard(void* stream);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
};

}  // namespace gpu
}  // namespace norma
