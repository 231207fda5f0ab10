// Warnings, which report what is allowed but is probably a mistake, such as a gradient that is lost. Each kind is
// printed once to stderr. With NORMA_STRICT=1 in the environment, every warning throws Error instead.
#pragma once

#include <functional>
#include <norma/export.hpp>
#include <string_view>

namespace norma::ops {

/// Sends warnings to `handler` in place of stderr, or to stderr again if it is empty. After this call, each kind of
/// warning is reported once more. The handler runs on the thread that warns, and NORMA_STRICT=1 passes it by.
NORMA_API void set_warning_handler(std::function<void(std::string_view message)> handler);

}  // namespace norma::ops
