// Each device keeps its random state in its own memory, so that a captured step draws new numbers on each replay.
#include "core/tensor/random.hpp"

#include <map>
#include <norma/create.hpp>

#include "core/base/locks.hpp"
#include "core/base/trace.hpp"
#include "core/tensor/fingerprint.hpp"

namespace norma {
namespace {

using std::int64_t;

struct Generators {
  std::uint64_t seed = 0;
  std::map<int, Tensor> states;  // by GPU index; the CPU is -1

  Tensor fresh_state() const { return from_vector<int64_t>({static_cast<int64_t>(seed), 0}, 2); }

  Tensor& state_on(Device device) {
    Tensor& state = states[device.is_cuda() ? device.index() : -1];
    if (!state.defined()) state = detail::copy_of(fresh_state(), {DType::i64, device});
    return state;
  }
};

Generators& generators() {
  static auto* const instance = new Generators;
  return *instance;
}

constinit thread_local detail::Draws* innermost_draws = nullptr;

Tensor draw(std::string_view op, backend::Sequence sequence, const Shape& shape, const TensorOptions& options) {
  const backend::Trace trace(op);
  Tensor result = empty(shape, options);
  if (result.numel() == 0) return result;
  const std::lock_guard lock(detail::mutex_of(detail::Lock::random));
  const auto [state, serial] = detail::Draws::next(options.device);
  detail::backend_of(result).generate(
      {sequence, result.numel(), detail::array_of(result), detail::array_of(state).as<backend::RandomState>()});
  detail::note_work(result.impl(), sequence, serial);
  return result;
}

}  // namespace

detail::Setting<detail::Draws*> detail::Draws::start() {
  taken_ = 0;
  outer_ = innermost_draws;
  return {innermost_draws, this};
}

detail::Draws::Draw detail::Draws::next(Device device) { return next_in(innermost_draws, device); }

detail::Draws::Draw detail::Draws::next_in(Draws* draws, Device device) {
  if (draws == nullptr) return {generators().state_on(device), new_serial()};
  const auto copy = [device](const Draw& draw) { return Draw{copy_of(draw.state, {DType::i64, device}), draw.serial}; };
  if (draws->taken_ < draws->kept_.size()) return copy(draws->kept_[draws->taken_++]);
  Draw draw = next_in(draws->outer_, device);
  draws->kept_.push_back(copy(draw));
  ++draws->taken_;
  return draw;
}

void manual_seed(std::uint64_t seed) {
  const std::lock_guard lock(detail::mutex_of(detail::Lock::random));
  generators().seed = seed;
  for (auto& [device, state] : generators().states) {
    if (state.defined()) state.copy_from(generators().fresh_state());
  }
}

Tensor rand(const Shape& shape, const TensorOptions& options) {
  detail::require_floating_dtype("rand", options.dtype);
  return draw("rand", backend::Sequence::uniform, shape, options);
}

Tensor randn(const Shape& shape, const TensorOptions& options) {
  detail::require_floating_dtype("randn", options.dtype);
  return draw("randn", backend::Sequence::normal, shape, options);
}

Tensor randperm(int64_t count, Device device) {
  if (count < 0) fail("randperm: got a count of {}, but needs 0 or more", count);
  return draw("randperm", backend::Sequence::permutation, count, {DType::i64, device});
}

Tensor detail::take_cpu_draw() {
  const std::lock_guard lock(mutex_of(Lock::random));
  const Tensor state = Draws::next(Device::cpu()).state;
  Tensor before = copy_of(state, state.options());
  ++array_of(state).as<backend::RandomState>()->draws;
  return before;
}

Tensor rng_state(Device device) {
  std::unique_lock lock(detail::mutex_of(detail::Lock::random));
  const Tensor state = detail::copy_of(generators().state_on(device), {DType::i64, device});
  lock.unlock();  // before the wait for the device
  return state.to(Device::cpu());
}

void set_rng_state(Device device, const Tensor& state) {
  detail::require_defined("set_rng_state", "the state", state);
  if (state.dtype() != DType::i64 || state.shape() != Shape(2)) {
    fail("set_rng_state: got {} {}, but needs i64 [2] as rng_state returns", state.dtype(), state.shape());
  }
  const std::lock_guard lock(detail::mutex_of(detail::Lock::random));
  generators().state_on(device).copy_from(state);
}

}  // namespace norma
