#pragma once

#include <filesystem>
#include <norma/tensor.hpp>

namespace example {

/// Reads an IDX file of unsigned bytes with `rank` axes, gzipped or not. An error names the file and the cause.
norma::Tensor read_idx(const std::filesystem::path& path, int rank);

}  // namespace example
