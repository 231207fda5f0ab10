#pragma once

#include "tests/support/norm_case.hpp"

namespace checks {

/// Every option of every norm, at a small size, with the given dtype.
std::vector<NormCase> variants(DType dtype);

/// One case for each way that the kernels group and scale, with groups of about `width` elements.
std::vector<NormCase> layouts(DType dtype, int64_t width, int64_t samples);

/// The one table: the variants in every dtype and mix, and the layouts at sizes around each change of strategy.
const std::vector<NormCase>& table();

}  // namespace checks
