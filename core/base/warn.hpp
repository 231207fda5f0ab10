// Not for .cu files: fmt 9 does not compile under nvcc as C++20.
#pragma once

#include <fmt/core.h>

#include <norma/export.hpp>
#include <string_view>
#include <utility>

namespace norma {
namespace detail {
NORMA_INTERNAL_API void report_warning(std::string_view kind, std::string_view message);
}

/// Reports something that is allowed but is probably a mistake. Like an error, the message names the operation, and it
/// also names the remedy. Warnings with the same format string are of one kind, which is reported once. With
/// NORMA_STRICT=1 this throws Error each time, so call it before anything has been changed.
template <class... Args>
void warn(fmt::format_string<Args...> message, Args&&... args) {
  const fmt::string_view kind = message;
  detail::report_warning({kind.data(), kind.size()}, fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace norma
