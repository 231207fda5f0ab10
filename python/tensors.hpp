// PyTorch's tensors, streams and threads, as Norma takes them.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <norma/device.hpp>
#include <norma/tensor.hpp>
#include <optional>

namespace norma::pytorch {

using TorchTensor = torch::stable::Tensor;
using torch::headeronly::ScalarType;

/// The order of a tensor's axes in memory. PyTorch's shape is [N, C, ...] for both.
enum class Layout { row_major, channels_last };

/// Throws Error for a dtype that Norma lacks.
DType dtype_of(ScalarType dtype);
Device device_of(const TorchTensor& tensor);
/// The sizes in the order that `layout` gives them in memory.
Shape shape_of(const TorchTensor& tensor, Layout layout = Layout::row_major);

/// New memory from PyTorch's allocator, on the device of `like`.
TorchTensor allocate(const TorchTensor& like, torch::headeronly::IntHeaderOnlyArrayRef sizes, ScalarType dtype,
                     Layout layout = Layout::row_major);

/// `tensor` itself if it is dense in that layout and starts at a multiple of `alignment` bytes, else such a copy.
TorchTensor packed(const TorchTensor& tensor, Layout layout, int alignment);

/// Norma's view of a packed tensor's memory, which has as many elements as `shape`.
Tensor borrow(const TorchTensor& tensor, const Shape& shape);

using Scratch = std::unique_ptr<void, AOTITorchError (*)(void*)>;
/// Memory from PyTorch's allocator, for work in the current stream of the current GPU.
Scratch gpu_scratch(int64_t bytes);

/// While it lives, Norma works as PyTorch would on that device: in its current stream, or with its count of threads.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> device_;
  std::optional<gpu::StreamGuard> stream_;
};

}  // namespace norma::pytorch
