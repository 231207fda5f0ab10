#pragma once

#include <type_traits>
#include <utility>

namespace norma::detail {

/// Gives a variable another value while it lives.
template <class T>
class Setting {
 public:
  [[nodiscard]] Setting(T& variable, std::type_identity_t<T> value)
      : variable_(variable), before_(std::exchange(variable, std::move(value))) {}
  ~Setting() { variable_ = std::move(before_); }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;

 private:
  T& variable_;
  T before_;
};

}  // namespace norma::detail
