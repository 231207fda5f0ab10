#pragma once

#include <norma/tensor.hpp>
#include <vector>

#include "core/base/setting.hpp"

namespace norma::detail {

/// Counts one draw of the CPU's random numbers, and returns a copy of the state from before it. With that state, any
/// device can compute the numbers of that draw.
[[nodiscard]] Tensor take_cpu_draw();

/// The random draws of a piece of work, so that it can run again with the same numbers. A draw that is repeated leaves
/// the device's generator alone, which other threads may be using.
class Draws {
 public:
  /// The generator's state before one draw. It stays on the device, so that a Graph can capture it.
  struct Draw {
    Tensor state;
    std::uint64_t serial = 0;
  };

  /// While the result lives, this thread repeats the draws that are kept, in their order, and then adds new ones. Such
  /// scopes nest.
  [[nodiscard]] Setting<Draws*> start();
  /// This thread's next draw, whose state the caller advances. The caller holds `Lock::random`.
  static Draw next(Device device);

 private:
  static Draw next_in(Draws* draws, Device device);

  std::vector<Draw> kept_;
  std::size_t taken_ = 0;
  Draws* outer_ = nullptr;
};

}  // namespace norma::detail
