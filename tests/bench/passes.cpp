#include "tests/bench/passes.hpp"

#include <algorithm>

namespace bench {

using namespace checks;

Passes::Passes(const NormCase& c, Device device, Clock& clock, int rounds) : case_(c), clock_(clock), rounds_(rounds) {
  NormInputs first = draw_inputs(c, device);
  if (c.masked) {
    // As in a batch of recordings: each sample is from half to all of the longest.
    const int64_t longest = c.shape[-1];
    const Tensor lengths = (rand(first.mask.shape().with(-1, 1), {.device = device}) + 1) * (0.5 * double(longest));
    first.mask = arange(longest, {DType::i64, device}) >= lengths;
  }
  constexpr int64_t kRotatedBytes = 400 << 20;
  const int64_t count = std::clamp<int64_t>(kRotatedBytes / (c.shape.numel() * size_of(c.dtype)), 2, 64);
  sets_.push_back(first);
  while (std::ssize(sets_) < count) sets_.push_back(first.transformed([](const Tensor& t) { return t.clone(); }));
  calls_ = sets_.size() * (device.is_cuda() && rounds > 3 ? std::max<std::size_t>(1, 8 / sets_.size()) : 1);
}

Verdict Passes::verify() const {
  constexpr int64_t kCheckedElements = 1 << 20;
  return verify_samples(case_, sets_[0], kCheckedElements / case_.shape.with(0, 1).numel());
}

double Passes::time(const std::function<void()>& prepare,
                    const std::function<std::vector<Tensor>(std::size_t, const NormInputs&)>& call) {
  std::vector<std::vector<Tensor>> kept(sets_.size());
  const auto body = [&] {
    for (std::size_t index = 0; index < calls_; ++index) {
      kept[index % sets_.size()].clear();
      kept[index % sets_.size()] = call(index, sets_[index % sets_.size()]);
    }
  };
  return clock_.time(prepare, body, rounds_) / static_cast<double>(calls_);
}

double Passes::stream(bool two_inputs) {
  return time([] {},
              [&](std::size_t /*index*/, const NormInputs& inputs) {
                const Tensor out = empty(case_.shape, inputs.x.options());
                // dy may be narrower than x, so the second input is another set's x.
                const Tensor& other =
                    inputs.dy.dtype() == case_.dtype ? inputs.dy : (&inputs == sets_.data() ? sets_[1] : sets_[0]).x;
                clock_.stream(inputs.x, two_inputs ? other : Tensor(), out);
                return std::vector{out};
              });
}

double Passes::forward() {
  return time([] {},
              [&](std::size_t /*index*/, const NormInputs& inputs) {
                const AddNormResult result = apply(case_, inputs);
                return std::vector{result.out, result.sum};
              });
}

double Passes::backward() {
  std::vector<std::unique_ptr<Tape>> tapes(calls_);
  std::vector<Root> roots(calls_);
  std::vector<Tensor> grads;
  const Tensor leaf = zeros({}).set_requires_grad();
  // The inputs are results of an earlier op, as in a network, and that op only keeps their gradients.
  const auto as_result = [&](const Tensor& input) {
    if (!is_floating(input.dtype())) return input;
    return record("input", input, {leaf}, [&](const Tensor& grad) {
      grads.push_back(grad);
      return std::vector<Tensor>(1);
    });
  };
  const auto prepare = [&] {
    for (std::size_t index = 0; index < calls_; ++index) {
      tapes[index] = std::make_unique<Tape>();
      const NormInputs& inputs = sets_[index % sets_.size()];
      roots[index] = root_of(case_, apply(case_, inputs.transformed(as_result)), inputs);
    }
  };
  return time(prepare, [&](std::size_t index, const NormInputs& /*inputs*/) {
    tapes[index]->backward(roots[index].output, roots[index].grad);
    return std::exchange(grads, {});
  });
}

}  // namespace bench
