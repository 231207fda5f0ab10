#pragma once

#include <iosfwd>

#include "cuda/runtime/device_properties.hpp"
#include "tests/bench/cases.hpp"

namespace bench {

/// Prints how the device would launch the case's forward and backward passes. It needs no GPU and allocates no input.
void explain(std::ostream& out, const Case& c, const norma::gpu::DeviceProperties& device);

}  // namespace bench
