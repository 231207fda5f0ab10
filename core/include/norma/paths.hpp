// Which code an operation ran, where the choice depends on the input and on the libraries that are installed.
#pragma once

#include <norma/export.hpp>
#include <string_view>

namespace norma {

/// The path that this thread's latest attention, convolution or pooling took, in its forward or its backward pass:
/// "cuDNN", "oneDNN", or one of Norma's own, which are "blocks", "GEMM", "im2col" and "windows". It is empty before the
/// first.
[[nodiscard]] NORMA_API std::string_view last_path();

}  // namespace norma
