#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "core/base/setting.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

/// The buffers and the gradients that one thread's work touches. A replay of that work skips the host's code, so it
/// needs these to tell whether the work is still the same, and to leave the host's state as that code would.
class CaptureRecord {
 public:
  /// The host's switches that the work has read or set, such as a module's training mode, each with its first value.
  using Modes = std::map<std::shared_ptr<bool>, bool>;

  /// While the result lives, the thread's work is noted here.
  [[nodiscard]] Setting<CaptureRecord*> watch();
  /// The one that this thread's work is noted in, or null.
  NORMA_INTERNAL_API static CaptureRecord* current();

  void note_new(const std::shared_ptr<Storage>& storage);
  void note_use(const std::shared_ptr<Storage>& storage);
  void note_grad(const Tensor& leaf, bool reads);
  void note_mode(const std::shared_ptr<bool>& mode) { modes_.emplace(mode, *mode); }
  /// The work reads or writes `rounded` as the by-product of `original`.
  void note_rounded(const Tensor& original, const Tensor& rounded);
  /// Whether the work has changed this buffer, which was there before it.
  bool has_changed(const Storage& storage) const;
  /// Ends the noting, and forgets the buffers that lived only inside the work.
  void finish();

  const std::vector<Device>& devices() const { return devices_; }
  const Modes& modes() const { return modes_; }
  /// Whether the work read a buffer and then let go of it, as `total = total + x` does.
  bool dropped_an_input() const { return dropped_an_input_; }
  bool uses_borrowed_memory() const { return uses_borrowed_memory_; }
  /// Whether a tensor that the work used has been given another buffer since.
  bool is_stale() const { return *stale_; }
  /// Whether each gradient that the work read, before it set it, is the same tensor now.
  bool finds_its_grads() const;
  /// Brings the rounded copies that the work uses up to date.
  void round_again() const;
  /// Counts the work's changes in place, and sets the gradients and the rounded copies that it left.
  void repeat_effects() const;

 private:
  struct Buffer {
    std::weak_ptr<Storage> storage;
    std::uint64_t version;  // at the first touch
    bool is_new, is_borrowed;
    bool changed = false;
  };
  /// A tensor or none, without a share in it: a gradient with one owner is added to in place.
  struct Identity {
    explicit Identity(const Tensor& tensor);
    bool is(const Tensor& tensor) const;
    const Storage *address = nullptr, *companion = nullptr;  // the second is of its unrounded sum or its factor
    std::weak_ptr<Storage> keeps_address;
    int64_t offset = 0;
    Strides strides = {};
  };
  struct Grad {
    Tensor leaf;
    bool was_read;
    Identity before;
    Tensor after = {};
  };
  struct RoundedCopy {
    std::weak_ptr<Storage> original;
    Tensor rounded;
    bool holds_after = false;
    bool holds_for(const Storage& storage) const;
    void leave_with(Storage& storage) const;
  };
  void note(const std::shared_ptr<Storage>& storage, bool is_new);

  // A weak pointer keeps its object's address from being reused.
  std::unordered_map<const Storage*, Buffer> buffers_;
  std::unordered_map<const TensorImpl*, Grad> grads_;
  std::unordered_map<const TensorImpl*, RoundedCopy> rounded_;
  std::vector<Device> devices_;
  Modes modes_;
  bool dropped_an_input_ = false, uses_borrowed_memory_ = false;
  std::shared_ptr<std::atomic<bool>> stale_ = std::make_shared<std::atomic<bool>>(false);
};

/// Tells each capture record that has this tensor's buffer that the tensor is about to get another.
void abandon_buffer(const Tensor& tensor);

/// A leaf's gradient, for a caller that reads it, or that only replaces it. The caller holds `lock_grad`.
Tensor& grad_to_read(const Tensor& leaf);
Tensor& grad_to_replace(const Tensor& leaf);
/// The same without the lock, for a reader that applies the gradient's `factor` itself.
[[nodiscard]] Tensor grad_before_factor(const Tensor& leaf);

}  // namespace norma::detail
