// The public side of the tape: its scopes, record(), save(), and a tensor's gradient.
#include <norma/autocast.hpp>
#include <norma/create.hpp>
#include <norma/ops/create.hpp>
#include <utility>

#include "core/autograd/pass.hpp"
#include "core/tensor/capture_record.hpp"
#include "core/tensor/unloaded.hpp"

namespace norma {
namespace {

/// The derivative of a loss with respect to itself.
Tensor unit_grad_of(std::string_view op, const Tensor& loss) {
  detail::require_floating(op, "the loss", loss);
  if (loss.numel() != 1) {
    fail("{}: the loss has shape {}, but needs one element{}", op, loss.shape(),
         op == "backward" ? ", or an output_grad of that shape" : "; take its sum");
  }
  const Tensor ready = std::exchange(loss.impl().unit_grad, {});
  return ready.defined() ? ready : ones(loss.shape(), loss.options());
}

}  // namespace

void detail::record_all(std::string_view name, std::span<Tensor> results, std::span<const Tensor> inputs,
                        FullBackward backward, const RecordOptions& options) {
  for (const Tensor& result : results) require_defined(name, "a recorded result", result);
  if (TapeImpl* tape = recording_tape()) {
    tape->add(name, results, inputs, std::move(backward), options);
  } else {
    for (Tensor& result : results) {
      detach_if_shared(result);
      if (!scope_state().is_paused) TapeImpl::note_sources(result, inputs);
    }
  }
}

Autocast::Autocast(DType dtype) {
  detail::require_floating_dtype("Autocast", dtype);
  detail::enter({.owner = this, .autocast = dtype});
}
Autocast::~Autocast() { detail::leave(this, /*is_autocast=*/true); }

Tape::Tape() : impl_(std::make_unique<detail::TapeImpl>()) { detail::enter({this, impl_.get()}); }
Tape::Tape(const std::vector<Tensor>& leaves) : Tape() { impl_->restrict_to(leaves); }
Tape::~Tape() { detail::leave(this); }

void Tape::backward(const Tensor& loss) { backward_with(loss, {}); }

void Tape::backward_with(const Tensor& loss, const BackwardOptions& options) {
  impl_->backward(loss, unit_grad_of("backward", loss), options);
}

std::vector<Tensor> Tape::gradients(const Tensor& loss, const std::vector<Tensor>& inputs,
                                    const BackwardOptions& options) {
  if (options.hook) fail("gradients: got a hook, but adds to no grad() that it could report; use backward_with");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (impl_->needs_grad(inputs[i])) continue;
    fail("gradients: input {} is {}, but needs to be a leaf or a result of this tape; call set_requires_grad first", i,
         inputs[i].defined() ? "a constant" : "undefined");
  }
  std::vector<Tensor> grads = impl_->backward(loss, unit_grad_of("gradients", loss), options, &inputs);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!grads[i].defined()) grads[i] = ops::zeros_like(inputs[i]);
  }
  return grads;
}

void Tape::backward(const Tensor& output, const Tensor& output_grad) {
  detail::require_floating("backward", "the output", output);
  detail::require_same_device("backward", "output_grad", output_grad, output);
  if (output_grad.shape() != output.shape()) {
    fail("backward: output_grad has shape {}, but needs the output's {}", output_grad.shape(), output.shape());
  }
  // Whoever gives the gradient of an f16 output has chosen its scale.
  impl_->backward(output, output_grad,
                  output.dtype() == DType::f16 ? BackwardOptions{.loss_scale = 1} : BackwardOptions{});
}

NoGrad::NoGrad() { detail::enter({this, nullptr}); }
NoGrad::~NoGrad() { detail::leave(this); }

Saved save(const Tensor& tensor) {
  Saved saved;
  if (tensor.defined()) {
    saved.tensor_ = tensor.detach();
    saved.origin_ = tensor;
    saved.version_ = tensor.impl().storage->version;
  }
  return saved;
}

Tensor Saved::get() const {
  if (tensor_.defined() && tensor_.impl().storage->version != version_) {
    fail("a saved {} tensor of shape {} was changed in place, but backward needs its old values", tensor_.dtype(),
         tensor_.shape());
  }
  const detail::TapeImpl* tape = detail::scope_state().innermost_tape;
  return tape != nullptr ? tape->tied(*this) : tensor_;
}

bool BackwardContext::needs(int input) const {
  if (input < 0 || input >= std::ssize(edges)) fail("needs: got input {}, but there are {}", input, edges.size());
  return edges[input].needed();
}

Tensor detail::record_one(std::string_view name, Tensor result, std::initializer_list<Tensor> inputs,
                          FullBackward backward, const RecordOptions& options) {
  detail::record_all(name, {&result, 1}, {inputs.begin(), inputs.size()}, std::move(backward), options);
  return result;
}

Tensor record(std::string_view name, Tensor result, const std::vector<Tensor>& inputs, Backward backward,
              const RecordOptions& options) {
  if (!backward) fail("{}: record got an empty function, but needs a backward", name);
  detail::record_all(
      name, {&result, 1}, inputs,
      [backward = std::move(backward)](const BackwardContext& context) { return backward(context.grads[0]); }, options);
  return result;
}

std::vector<Tensor> record(std::string_view name, std::vector<Tensor> results, const std::vector<Tensor>& inputs,
                           detail::FullBackward backward, const RecordOptions& options) {
  if (!backward) fail("{}: record got an empty function, but needs a backward", name);
  detail::record_all(name, results, inputs, std::move(backward), options);
  return results;
}

Tensor Tensor::set_requires_grad(bool on) {
  if (on) detail::require_floating("set_requires_grad", "the tensor", *this);
  if (!impl().is_leaf && requires_grad()) {
    fail("set_requires_grad: got a result of the live tape, but needs a leaf; detach() it first");
  }
  if (!impl().is_leaf) impl().maker = detail::checkpoint_run();
  detail::inherit_unloaded(*this);
  impl().is_leaf = on;
  impl().is_frozen = !on;
  return *this;
}

bool Tensor::requires_grad() const {
  if (!defined()) return false;
  const detail::TapeImpl* tape = detail::scope_state().innermost_tape;
  return impl().is_leaf || (tape != nullptr && tape->needs_grad(*this));
}

Tensor Tensor::grad() const {
  const auto lock = detail::lock_grad(*this);
  Tensor& grad = detail::grad_to_read(*this);
  detail::round_sum(grad, dtype());
  return grad;
}

void Tensor::zero_grad() {
  if (detail::is_changed_already(impl().maker)) return;
  const auto lock = detail::lock_grad(*this);
  detail::grad_to_replace(*this) = {};
}

void Tensor::set_grad(const Tensor& grad) {
  if (!grad.defined()) return zero_grad();
  if (grad.shape() != shape() || grad.dtype() != dtype() || grad.device() != device()) {
    fail("set_grad: got {} {} on {}, but needs {} {} on {}", grad.dtype(), grad.shape(), grad.device(), dtype(),
         shape(), device());
  }
  if (detail::is_changed_already(impl().maker)) return;
  const auto lock = detail::lock_grad(*this);
  detail::grad_to_replace(*this) = grad.detach();
  impl().got_grad = true;
}

}  // namespace norma
