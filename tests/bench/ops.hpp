#pragma once

#include <string>
#include <vector>

#include "tests/bench/clock.hpp"

namespace bench {

/// Times operations on large tensors beside `stream`, and a few tiny ones. With no groups, it times all: "basic" for
/// element-wise operations and reductions, "softmax", "dropout", "layout" and "embedding".
void time_ops(norma::Device device, Clock& clock, const std::vector<std::string>& groups);

}  // namespace bench
