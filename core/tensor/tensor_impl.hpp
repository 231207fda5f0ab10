// What a Tensor handle points to, and the helpers that operations use to reach the seam.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <norma/format.hpp>
#include <norma/tensor.hpp>
#include <string_view>

#include "core/backend/backend.hpp"
#include "core/base/fail.hpp"
#include "core/base/locks.hpp"

namespace norma::detail {

using std::int64_t;
using Strides = std::array<int64_t, kMaxRank>;
NORMA_INTERNAL_API void set_contiguous_strides(Strides& strides, const Shape& shape);
inline Strides contiguous_strides(const Shape& shape) {
  Strides strides = {};
  set_contiguous_strides(strides, shape);
  return strides;
}

/// A number that no other call gets.
std::uint64_t new_serial();
/// The serial of the CheckpointRun that this thread is in, or 0.
std::uint64_t checkpoint_run();

struct Unloaded;

/// See by_products.hpp. Each may be undefined.
struct ByProducts {
  Tensor rounded;      // all of an f32 buffer, in a 16-bit dtype
  Tensor column_sums;  // [parts, columns], to be added up
  std::uint64_t version = 0;
  const backend::Timeline* capture = nullptr;
};

struct Storage {
  Storage(Device device, void* data) : device(device), data(data) {}

  Device device;
  void* data;
  backend::CachingAllocator::Handle block;                    // null if the memory is borrowed, or there is none
  std::atomic<std::uint64_t> version = 0;                     // counts changes in place
  std::vector<std::weak_ptr<std::atomic<bool>>> stale_flags;  // of the graphs that use it; see CaptureRecord
  // The last copy_from of a recorded value into it: the pass of the tape, or 0, and the version that it left.
  std::atomic<std::uint64_t> copy_pass = 0, copy_version = 0;
  std::atomic<bool> is_exposed = false;  // by data_ptr(), so it may change while its version stays
  std::shared_ptr<Unloaded> unloaded;    // see unloaded.hpp
  // See fingerprint.hpp. What no checkpoint has made is like nothing else.
  std::uint64_t maker = checkpoint_run(), origin = maker != 0 ? 0 : new_serial();

  ByProducts by_products;
  /// The last capture that has used it and is not a Graph's. Its replays may write it while its version stays.
  std::atomic<const backend::Timeline*> capture = nullptr;
  bool by_products_hold() const {
    return by_products.version == version && by_products.capture == capture && !is_exposed;
  }
  // Hints of which by-products will be used.
  std::atomic<DType> rounded_to = DType::f32;  // by a product, since an optimizer last wrote it
  bool has_bias = false;                       // a bias that needs a gradient has been added to its rows
};

struct View {
  std::shared_ptr<Storage> storage;
  DType dtype = DType::f32;
  Shape shape;
  Strides strides = {};
  int64_t offset = 0;  // in elements
  // Set by channels_last(). Strides cannot tell: a transposed [N, L, C] has the same, and its results are contiguous.
  bool keeps_channels_last = false;

  int64_t size(int axis) const { return shape.begin()[axis]; }
};

struct TensorImpl : View {
  explicit TensorImpl(View view) : View(std::move(view)), version(storage->version) {}
  /// All of a new buffer. A View or strides on the way would be cleared and copied, which a small call notices.
  TensorImpl(std::shared_ptr<Storage> buffer, DType type, const Shape& sizes) : version(0) {
    storage = std::move(buffer), dtype = type, shape = sizes;
    set_contiguous_strides(strides, sizes);
  }

  std::uint64_t version;   // of the buffer, when this handle was made or recorded
  bool is_frozen = false;  // a constant on purpose, by set_requires_grad(false) or as a leaf's detach()
  bool got_grad = false;   // by set_grad, at any time
  bool is_listed = false;  // as a parameter, by a module's visit
  // A leaf that requires a gradient:
  bool is_leaf = false;
  std::uint64_t maker = 0;  // the CheckpointRun that made it one
  Tensor grad;              // f32 for a 16-bit leaf, from the time that it becomes a long sum until it is read
  // A leaf's gradient, which has at most one of these:
  Tensor unrounded;  // the f32 sum that it was rounded from
  Tensor factor;     // of a clip, in f64; the buffer has yet to be multiplied by it
  // What is computed from a leaf:
  Tensor viewed_leaf;
  std::uint64_t epoch = 0;  // the id of the newest tape of any thread at that time
  // A recorded result:
  std::uint64_t tape = 0;
  int64_t slot = -1;
  Tensor unit_grad;  // of a loss whose kernel has written the 1 that backward starts from
};

/// Guards `grad`, which the tapes of several threads may add to.
[[nodiscard]] inline std::unique_lock<std::mutex> lock_grad(const Tensor& leaf) {
  return std::unique_lock(mutex_of(Lock::gradients, &leaf.impl()));
}

/// A new handle, with no gradient and no history.
[[nodiscard]] NORMA_INTERNAL_API Tensor make_tensor(View view);
/// `tensor` seen with `shape`, by NumPy's rules. Not recorded.
View broadcast_view(std::string_view op, const Tensor& tensor, const Shape& shape);

/// Turns a negative axis into a positive one, and throws if it is out of range.
int checked_axis(std::string_view op, int axis, const Shape& shape);
/// The products of the sizes before `first`, from `first` to `last` inclusive, and after.
backend::Around around(const Shape& shape, int first, int last);

/// The first element, for a job that the caller is about to queue. Null for an undefined tensor.
NORMA_INTERNAL_API backend::Array array_of(const Tensor& tensor);
backend::Array array_of(const View& view);
inline backend::Backend& backend_of(const Tensor& tensor) { return backend::backend_of(tensor.device()); }

/// `tensor` itself if it is contiguous and of that dtype, else such a copy. Not recorded; undefined stays so.
[[nodiscard]] NORMA_INTERNAL_API Tensor packed(const Tensor& tensor, DType dtype);
[[nodiscard]] NORMA_INTERNAL_API Tensor packed(const Tensor& tensor);
/// A contiguous copy. Not recorded.
[[nodiscard]] Tensor copy_of(const Tensor& tensor, const TensorOptions& options);

/// From a view's first byte to past its last. Borrowed memory can overlap with no storage in common.
struct AddressRange {
  std::intptr_t first, last;
  bool meets(const AddressRange& other) const { return first < other.last && other.first < last; }
};
AddressRange address_range(const View& view);
inline bool may_overlap(const View& a, const View& b) { return address_range(a).meets(address_range(b)); }

/// Gives every handle to `tensor` the contents of `replacement`, and moves its gradient along.
void rebind(Tensor& tensor, const Tensor& replacement);

NORMA_INTERNAL_API void require_defined(std::string_view op, std::string_view name, const Tensor& tensor);
void require_floating(std::string_view op, std::string_view name, const Tensor& tensor);
void require_floating_dtype(std::string_view op, DType dtype);
void require_same_device(std::string_view op, std::string_view name, const Tensor& tensor, const Tensor& first);
double checked_non_negative(std::string_view op, std::string_view name, double value);

}  // namespace norma::detail
