// What a recorded backward pass does that the usual one does not.
#include <algorithm>
#include <utility>

#include "core/autograd/pass.hpp"

namespace norma::detail {

std::vector<Tensor> TapeImpl::call_recorded(std::size_t index, BackwardContext context) {
  // A copy, because the function appends to the vector that it is in.
  const Node node = nodes_[index];
  if (node.is_twice_differentiable) {
    context.is_recorded = true;
    const std::optional<std::size_t> outer = std::exchange(recorded_node_, index);
    std::vector<Tensor> grads = node.backward(context);
    recorded_node_ = outer;
    return grads;
  }
  const NoGrad paused;
  std::vector<Tensor> grads = node.backward(context);
  // These gradients depend on the node's inputs and on dy in a way that the tape cannot follow. As constants they would
  // give a second derivative of zero, so they become the results of a node that throws.
  const FullBackward refuse = [](const BackwardContext&) -> std::vector<Tensor> {
    fail(
        "a gradient of its gradient is needed, but it has no second derivative; if it is your own operation and its "
        "backward is made of differentiable operations, record it with {{.twice_differentiable = true}}");
  };
  nodes_.push_back({node.name, edges_.size(), slots_.size(), refuse, true});
  for (std::size_t i = 0; i < context.edges.size(); ++i) edges_.push_back(Edge(edges_[node.first_edge + i]));
  for (const Tensor& dy : context.grads) edges_.push_back(edge_to(dy));
  for (Tensor& grad : grads) {
    if (!grad.defined()) continue;
    grad = grad.detach();
    add_slot(grad, nullptr);
  }
  return grads;
}

Tensor TapeImpl::tied(const Saved& saved) const {
  const Tensor& origin = saved.origin_;
  if (!recorded_node_ || !origin.defined()) return saved.tensor_;
  if (follows(origin)) {
    if (origin.impl().storage == saved.tensor_.impl().storage) return origin;
    fail("a saved tensor of shape {} was moved or converted, but a recorded backward needs it", origin.shape());
  }
  // An operation saves its result before `record` ties that to the tape.
  for (std::size_t slot = nodes_[*recorded_node_].first_slot; slot < position_of(*recorded_node_ + 1).slot; ++slot) {
    if (slots_[slot].given != &origin.impl()) continue;
    Tensor result = saved.tensor_.detach();
    stamp(result, freed_slots_ + static_cast<int64_t>(slot));
    return result;
  }
  return saved.tensor_;
}

Tensor TapeImpl::stand_in(std::size_t input, const Tensor& values) {
  if (!recorded_node_) fail("a composed form is differentiated only in a recorded pass");
  Edge edge = edges_[nodes_[*recorded_node_].first_edge + input];
  if (!values.defined() || !edge.needed()) return values;
  const auto pass_on = [](const BackwardContext& context) { return std::vector{context.grads[0]}; };
  nodes_.push_back({nodes_[*recorded_node_].name, edges_.size(), slots_.size(), pass_on, true});
  edges_.push_back(std::move(edge));
  Tensor result = values.detach();
  add_slot(result, nullptr);
  return result;
}

std::vector<Tensor> differentiate(const BackwardContext& context, std::vector<Tensor> inputs, const Composed& forward) {
  TapeImpl* tape = recording_tape();
  if (tape == nullptr || inputs.size() != context.edges.size()) {
    fail("a composed form needs a recorded pass, and one tensor for each of {} inputs", context.edges.size());
  }
  const TapeImpl::Position start = tape->end();
  std::vector<Tensor> selected(inputs.size());
  for (int i = 0; i < std::ssize(inputs); ++i) {
    inputs[i] = tape->stand_in(i, inputs[i]);
    if (!context.needs(i)) continue;
    if (!inputs[i].defined()) fail("input {} needs a gradient, but was not saved", i);
    selected[i] = inputs[i];
  }
  const std::vector<Tensor> results = forward(inputs);
  BackwardPass pass(*tape, {.record = true}, start);
  pass.select(selected);
  for (std::size_t i = 0; i < results.size(); ++i) pass.seed(results[i], context.grads[i]);
  pass.run();
  return pass.take_selected();
}

}  // namespace norma::detail
