// A part of Tensor's representation, which has no public names.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>

namespace norma::detail {

/// A std::shared_ptr that can be in a constant expression while it is null. So a struct of options can gain a Tensor,
/// and a program may still declare it `constexpr`.
template <class T>
union LiteralPointer {
  constexpr LiteralPointer() noexcept : shared() {}
  constexpr LiteralPointer(const LiteralPointer& other) noexcept : shared() { *this = other; }
  constexpr LiteralPointer(LiteralPointer&& other) noexcept : shared() { *this = std::move(other); }
  constexpr LiteralPointer& operator=(const LiteralPointer& other) noexcept {
    if (!std::is_constant_evaluated()) shared = other.shared;
    return *this;
  }
  constexpr LiteralPointer& operator=(LiteralPointer&& other) noexcept {
    if (!std::is_constant_evaluated()) shared = std::move(other.shared);
    return *this;
  }
  constexpr ~LiteralPointer() {
    if (!std::is_constant_evaluated()) shared.~shared_ptr();
  }

  std::shared_ptr<T> shared;
  char unused;  // a union is a literal type if one of its members is
};

}  // namespace norma::detail
