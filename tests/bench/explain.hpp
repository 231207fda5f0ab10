#pragma once

#include <iosfwd>

#include "tests/bench/cases.hpp"

namespace bench {

/// Prints how an H100 would launch the case's forward and backward passes. It needs no GPU and allocates no input.
void explain(std::ostream& out, const Case& c);

}  // namespace bench
