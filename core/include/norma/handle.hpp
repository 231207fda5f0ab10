// A part of Tensor's representation, which has no public names.
#pragma once

#include <atomic>
#include <norma/export.hpp>
#include <utility>

namespace norma::detail {

/// The base of TensorImpl. The count belongs to the object, and is no part of its value.
struct Counted {
  Counted() = default;
  Counted(const Counted& /*other*/) noexcept {}
  Counted& operator=(const Counted& /*other*/) noexcept { return *this; }  // NOLINT(bugprone-unhandled-self-assignment)
  ~Counted() = default;

  std::atomic<int> handles = 1;
};

NORMA_API void delete_tensor(Counted* impl) noexcept;

/// A share in a TensorImpl. Unlike std::shared_ptr, it can be in a constant expression while it is null. So a struct of
/// options can gain a Tensor, and a program may still declare that struct `constexpr`.
class Handle {
 public:
  Handle() = default;
  /// Takes a new TensorImpl's first share.
  explicit Handle(Counted* impl) : impl_(impl) {}
  constexpr Handle(const Handle& other) noexcept : impl_(other.impl_) {
    if (impl_ != nullptr) impl_->handles.fetch_add(1, std::memory_order_relaxed);
  }
  constexpr Handle(Handle&& other) noexcept : impl_(std::exchange(other.impl_, nullptr)) {}
  constexpr Handle& operator=(Handle other) noexcept {
    std::swap(impl_, other.impl_);
    return *this;
  }
  constexpr ~Handle() {
    if (impl_ != nullptr && impl_->handles.fetch_sub(1, std::memory_order_acq_rel) == 1) delete_tensor(impl_);
  }

  Counted* get() const { return impl_; }
  bool is_unique() const { return impl_ != nullptr && impl_->handles == 1; }

 private:
  Counted* impl_ = nullptr;
};

}  // namespace norma::detail
