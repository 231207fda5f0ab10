#pragma once

#include <norma/tensor.hpp>

namespace norma::detail {

/// Counts one draw of the CPU's random numbers, and returns a copy of the state from before it. With that state, any
/// device can compute the numbers of that draw.
[[nodiscard]] Tensor take_cpu_draw();

/// `rng_state`, but the copy stays on the device, so that a Graph can capture it.
[[nodiscard]] Tensor rng_state_on(Device device);

}  // namespace norma::detail
