#pragma once

#include <string_view>

namespace norma {

/// Sets what `last_path` returns. `path` is a literal.
void note_path(std::string_view path);

}  // namespace norma
