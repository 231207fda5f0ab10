#include "core/autograd/tape.hpp"

#include <algorithm>
#include <atomic>

#include "core/autograd/pass.hpp"
#include "core/base/trace.hpp"

namespace norma::detail {
namespace {

std::uint64_t new_tape_id() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

bool views_leaf(const Tensor& result, const Tensor& input) {
  if (!input.defined()) return false;
  const TensorImpl& source = input.impl();
  return (source.is_leaf || source.views_leaf) && source.storage == result.impl().storage;
}

}  // namespace

TapeImpl::TapeImpl() : id_(new_tape_id()), pass_(id_) {}

void TapeImpl::restrict_to(const std::vector<Tensor>& leaves) {
  only_leaves_.emplace();
  for (const Tensor& leaf : leaves) only_leaves_->insert(&leaf.impl());
}

bool TapeImpl::needs_grad(const Tensor& tensor) const {
  if (!tensor.defined()) return false;
  const TensorImpl& impl = tensor.impl();
  return is_result(impl) || (impl.is_leaf && (!only_leaves_ || only_leaves_->contains(&impl)));
}

Edge TapeImpl::edge_to(const Tensor& tensor) const {
  if (!needs_grad(tensor)) return {};
  return is_result(tensor.impl()) ? Edge{{}, tensor.impl().slot - freed_slots_} : Edge{tensor};
}

void TapeImpl::add(std::string_view name, std::span<Tensor> results, std::span<const Tensor> inputs,
                   FullBackward backward, const ops::RecordOptions& options) {
  const bool adds_node =
      std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) { return needs_grad(input); });
  if (adds_node && checkpoint_run_ != nullptr) {
    for (const Tensor& input : inputs)
      checkpoint_run_->versions += input.defined() ? input.impl().storage->version.load() : 0;
    if (checkpoint_run_->is_second) return refill(*checkpoint_run_, name, results, inputs, std::move(backward));
    backward = nullptr;
  }
  Cut inherited = Cut::none;
  for (const Tensor& input : inputs) {
    const Cut cut = cut_of(input);
    if (cut == Cut::none) continue;
    inherited = cut;
    if (adds_node) cuts_.push_back({nodes_.size(), cut});
  }
  if (adds_node) {
    nodes_.push_back(
        {std::string(name), edges_.size(), slots_.size(), std::move(backward), options.twice_differentiable});
    for (const Tensor& input : inputs) edges_.push_back(edge_to(input));
  }
  for (Tensor& result : results) {
    const TensorImpl* given = &result.impl();
    detach_if_shared(result);
    if (adds_node) {
      add_slot(result, given);
      result.impl().views_leaf =
          std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) { return views_leaf(result, input); });
    } else if (inherited != Cut::none) {
      stamp(result, static_cast<int64_t>(inherited));
    }
  }
}

void TapeImpl::add_slot(const Tensor& result, const TensorImpl* given) {
  stamp(result, freed_slots_ + std::ssize(slots_));
  slots_.push_back({result.shape(), result.options(), layout_of(result), given});
}

TapeImpl::Position TapeImpl::position_of(std::size_t node) const {
  return node == nodes_.size() ? end() : Position{node, nodes_[node].first_edge, nodes_[node].first_slot};
}

void TapeImpl::note_slice(const Tensor& result, const Slice& slice) {
  if (is_result(result.impl())) slots_[edge_to(result).slot].slice = slice;
}

void TapeImpl::stamp(const Tensor& result, int64_t slot) const {
  TensorImpl& impl = result.impl();
  if (!is_floating(impl.dtype)) return;
  impl.tape = id_;
  impl.slot = slot;
  impl.version = impl.storage->version;
  impl.is_frozen = false;
}

std::vector<Tensor> TapeImpl::backward(const Tensor& output, const Tensor& output_grad, const BackwardOptions& options,
                                       const std::vector<Tensor>* inputs, const GradHook& hook) {
  if (in_backward_) fail("backward: this tape is in a backward pass already, but needs to finish that first");
  if (checkpoint_run_ != nullptr) fail("backward: called in a checkpointed function, but needs to be outside it");
  if (!needs_grad(output)) {
    if (output.impl().tape == 0 || cut_of(output) == Cut::copied) {
      fail(
          "backward: got an output with no history, but needs one that was computed, while this tape was "
          "recording, from a tensor that requires a gradient");
    }
    fail("backward: got a result of another tape, or of one that backward has emptied, but needs one of this tape");
  }
  const backend::Trace trace("backward");
  const ScopeGuard recording({.tape = options.record ? this : nullptr});
  // A recorded pass calls operations where the usual one runs kernels in the dtypes of the forward pass.
  std::optional<ScopeGuard> no_autocast;
  if (options.record) no_autocast.emplace(Scope{.ends_autocast = true});
  std::vector<Tensor> grads;
  try {
    in_backward_ = true;
    warn_of_cuts(output);
    BackwardPass pass(*this, options);
    if (inputs != nullptr) pass.select(*inputs);
    pass.seed(output, output_grad);
    pass.run(hook);
    grads = pass.take_selected();
    for (std::size_t i = 0; i < grads.size(); ++i) make_unshared(grads[i], layout_of((*inputs)[i]));
    in_backward_ = false;
  } catch (...) {
    clear();
    throw;
  }
  if (!options.retain && !options.record) clear();
  return grads;
}

std::vector<Tensor> TapeImpl::leaves_of(const Tensor& output) const {
  std::vector<Tensor> leaves;
  std::vector<bool> is_reached(slots_.size());
  const auto follow = [&](const Edge& edge) {
    if (edge.leaf.defined()) leaves.push_back(edge.leaf);
    if (edge.slot >= 0) is_reached[edge.slot] = true;
  };
  follow(edge_to(output));
  for (std::size_t node = nodes_.size(); node-- > 0;) {
    const Position first = position_of(node), next = position_of(node + 1);
    bool leads_there = false;
    for (std::size_t slot = first.slot; slot < next.slot; ++slot) leads_there = leads_there || is_reached[slot];
    for (std::size_t edge = first.edge; leads_there && edge < next.edge; ++edge) follow(edges_[edge]);
  }
  return leaves;
}

bool TapeImpl::is_sole_owner(const Saved& saved) {
  if (!saved.tensor_.defined()) return false;
  const Storage& storage = *saved.tensor_.impl().storage;
  // The buffer's two owners are the two handles of the Saved.
  return saved.tensor_.impl_.is_unique() && saved.origin_.impl_.is_unique() &&
         saved.origin_.impl().storage.get() == &storage && saved.tensor_.impl().storage.use_count() == 2 &&
         storage.block != nullptr;
}

void TapeImpl::clear() {
  pass_ = new_tape_id();
  freed_slots_ += std::ssize(slots_);
  cuts_.clear();
  rounded_.clear();
  checkpoints_.clear();
  nodes_.clear();
  edges_.clear();
  slots_.clear();
  in_backward_ = false;
  recorded_node_.reset();
}

}  // namespace norma::detail
