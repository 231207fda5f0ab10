#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace norma::backend {

/// The caller's memory for a job's scratch, aligned to 16 bytes. With none, scratch comes from the allocator.
using Workspace = std::optional<std::span<std::byte>>;

}  // namespace norma::backend
