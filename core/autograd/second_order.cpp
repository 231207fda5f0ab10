// What a recorded backward pass does that the usual one does not.
#include <utility>

#include "core/autograd/pass.hpp"

namespace norma::detail {

std::vector<Tensor> TapeImpl::call_recorded(std::size_t index, BackwardContext context) {
  // A copy, because the function appends to the vector that it is in.
  const Node node = nodes_[index];
  if (node.is_twice_differentiable) {
    context.is_recorded = true;
    const Setting running(activity_.recorded_node, index);
    return node.backward(context);
  }
  const NoGrad paused;
  std::vector<Tensor> grads = node.backward(context);
  // These gradients depend on the node's inputs and on dy in a way that the tape cannot follow. As constants they would
  // give a second derivative of zero, so they become the results of a node that throws.
  const FullBackward missing = [](const BackwardContext&) -> std::vector<Tensor> {
    fail(
        "a gradient of its gradient is needed, but it has no second derivative; if it is your own operation and its "
        "backward is made of differentiable operations, record it with {{.twice_differentiable = true}}");
  };
  add_node(node.name, missing, true);
  for (std::size_t i = 0; i < context.edges.size(); ++i) add_edge(edges_[node.first_edge + i]);
  for (const Tensor& dy : context.grads) add_edge(edge_to(dy));
  for (Tensor& grad : grads) {
    if (!grad.defined()) continue;
    grad = grad.detach();
    add_slot(grad);
  }
  return grads;
}

Tensor TapeImpl::tied(const Saved& saved) const {
  const Tensor& origin = saved.origin_;
  const std::optional<std::size_t> node = activity_.recorded_node;
  if (!node || !origin.defined()) return saved.tensor_;
  if (follows(origin)) {
    if (origin.impl().storage == saved.tensor_.impl().storage) return origin;
    fail("a saved tensor of shape {} was moved or converted, but a recorded backward needs it", origin.shape());
  }
  // An operation saves its result before `record` ties that to the tape.
  for (std::size_t slot = nodes_[*node].first_slot; slot < position_of(*node + 1).slot; ++slot) {
    if (slots_[slot].given != &origin.impl()) continue;
    Tensor result = saved.tensor_.detach();
    stamp(result, freed_slots_ + static_cast<int64_t>(slot));
    return result;
  }
  return saved.tensor_;
}

Tensor TapeImpl::stand_in(std::size_t input, const Tensor& values) {
  if (!activity_.recorded_node) fail("a composed form is differentiated only in a recorded pass");
  const Node& node = nodes_[*activity_.recorded_node];
  Edge edge = edges_[node.first_edge + input];
  if (!values.defined() || !edge.needed()) return values;
  const auto pass_on = [](const BackwardContext& context) { return std::vector{context.grads[0]}; };
  add_node(node.name, pass_on, true);
  add_edge(std::move(edge));
  Tensor result = values.detach();
  add_slot(result);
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
