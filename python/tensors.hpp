// PyTorch's tensors, memory, streams and threads, as Norma takes them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <norma/device.hpp>
#include <norma/tensor.hpp>
#include <optional>
#include <vector>

namespace norma::pytorch {

/// Throws Refusal for a dtype that Norma lacks.
DType dtype_of(at::ScalarType dtype);
/// PyTorch's elements may lie at any address, as in a file that is mapped into memory, but Norma's may not.
bool is_element_aligned(const at::Tensor& tensor);

/// While it lives, Norma works as PyTorch would on x's device: in its current stream or with its count of threads, and
/// with memory from its allocator.
class DeviceScope {
 public:
  explicit DeviceScope(const at::Tensor& x);

  /// Norma's view of the tensor, or of an aligned copy that lives as long as the scope. Undefined stays so.
  Tensor borrow(const at::Tensor& tensor);
  /// `at::empty` on the scope's device, less the way through the dispatcher, which a small norm would feel.
  at::Tensor empty(at::IntArrayRef sizes, at::ScalarType dtype, at::MemoryFormat format) const;

 private:
  c10::OptionalDeviceGuard device_;
  std::optional<gpu::StreamGuard> stream_;
  std::vector<at::Tensor> copies_;
};

}  // namespace norma::pytorch
