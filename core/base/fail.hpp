// Not for .cu files: fmt 9 does not compile under nvcc as C++20.
#pragma once

#include <fmt/core.h>

#include <norma/error.hpp>
#include <utility>

namespace norma {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace norma
