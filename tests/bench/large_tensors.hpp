// Times operations on tensors that no cache holds, beside `stream`.
#pragma once

#include <deque>
#include <norma/format.hpp>
#include <norma/norma.hpp>

#include "tests/bench/clock.hpp"

namespace bench {

using namespace norma;
using std::int64_t;

inline constexpr int kRounds = 9, kCalls = 4;

struct Op {
  std::string name;
  std::vector<Tensor> inputs;
  std::function<Tensor(const std::vector<Tensor>&)> run;
};

inline double bytes_of(const Tensor& tensor) { return static_cast<double>(tensor.numel() * size_of(tensor.dtype())); }

inline double microseconds(Clock& clock, const std::function<void()>& call, int calls = kCalls) {
  const auto body = [&] {
    for (int i = 0; i < calls; ++i) call();
  };
  return clock.time([] {}, body, kRounds) / calls;
}

/// Two tensors that are far larger than the caches, and the speed of `stream` on them.
class LargeTensors {
 public:
  LargeTensors(DType dtype, Device device, Clock& clock)
      : a(rand({kBytes / size_of(dtype) / kWidth, kWidth}, {dtype, device}) * 4 - 2),
        b(a * a + 0.5),
        clock_(clock),
        calls_(device.is_cuda() ? kCalls : 1) {
    const Tensor out = empty(a.shape(), a.options());
    one_input_rate_ = 2 * bytes_of(a) / time([&] { clock.stream(a, {}, out); });
    two_input_rate_ = 3 * bytes_of(a) / time([&] { clock.stream(a, b, out); });
  }

  double time(const std::function<void()>& call) const {
    call();  // so that the allocator has the memory before a capture
    return microseconds(clock_, call, calls_);
  }

  /// The time of the backward pass alone. `forward` maps a leaf with the values of x to a result.
  double time_backward(const std::function<Tensor(const Tensor&)>& forward, const Tensor& x, const Tensor& dy) const {
    std::deque<std::tuple<Tape, Tensor>> passes;
    const auto prepare = [&] {
      while (std::ssize(passes) < calls_) {
        auto& [tape, result] = passes.emplace_back();
        result = forward(x.detach().set_requires_grad());
      }
    };
    const auto body = [&] {
      for (; !passes.empty(); passes.pop_back())
        std::get<Tape>(passes.back()).backward(std::get<Tensor>(passes.back()), dy);
    };
    prepare();
    body();
    return clock_.time(prepare, body, kRounds) / calls_;
  }

  void print(const std::string& name, double time, double bytes, bool two_large_inputs) const {
    fmt::print("{},{},{:.1f},{:.2f}\n", name, a.dtype(), time,
               bytes / time / (two_large_inputs ? two_input_rate_ : one_input_rate_));
    std::fflush(stdout);
  }

  void time_each(const std::vector<Op>& ops) const {
    for (const Op& op : ops) {
      double bytes = bytes_of(op.run(op.inputs));
      for (const Tensor& input : op.inputs) bytes += bytes_of(input);
      print(op.name, time([&] { (void)op.run(op.inputs); }), bytes,
            op.inputs.size() > 1 && op.inputs[1].numel() == op.inputs[0].numel());
    }
  }

  const Tensor a, b;

 private:
  static constexpr int64_t kBytes = 256 << 20, kWidth = 4096;
  Clock& clock_;
  int calls_;
  double one_input_rate_ = 0, two_input_rate_ = 0;
};

/// Times the norms with the steps that models put around them.
void time_forms(const LargeTensors& large);

}  // namespace bench
