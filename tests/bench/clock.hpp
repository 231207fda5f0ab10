#pragma once

#include <functional>
#include <memory>
#include <norma/tensor.hpp>

namespace bench {

/// How one device's work is timed, and the limit that it is compared with.
class Clock {
 public:
  virtual ~Clock() = default;
  /// The median microseconds of `body`, over `rounds`. `prepare` is not timed, and comes before each run of the
  /// body's host code: a GPU runs that once, and times replays of its graph.
  virtual double time(const std::function<void()>& prepare, const std::function<void()>& body, int rounds) = 0;
  /// `stream`: an element-wise pass that reads a, and b if it is defined, and writes out.
  virtual void stream(const norma::Tensor& a, const norma::Tensor& b, const norma::Tensor& out) = 0;
};

std::unique_ptr<Clock> cpu_clock();
/// While it lives, this thread's work goes to a stream of its own.
std::unique_ptr<Clock> gpu_clock(int device);

}  // namespace bench
