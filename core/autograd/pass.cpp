#include "core/autograd/pass.hpp"

#include <algorithm>
#include <norma/ops.hpp>

#include "core/base/trace.hpp"
#include "core/ops/views.hpp"
#include "core/tensor/capture_record.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

bool can_overwrite(const Tensor& tensor, Layout layout) { return tensor.is_sole_owner() && has_layout(tensor, layout); }

}  // namespace

void make_unshared(Tensor& grad, Layout layout) {
  if (grad.defined() && !can_overwrite(grad, layout)) grad = recorded_copy("clone", layout, grad, grad.options());
}

BackwardPass::BackwardPass(TapeImpl& tape, const BackwardOptions& options, TapeImpl::Position start)
    : tape_(tape),
      options_{.retain = options.retain || options.record, .record = options.record},
      start_(start),
      end_(tape.end()),
      edges_(std::span(tape.edges_).subspan(start.edge)),
      grads_(end_.slot - start.slot) {
  if (!options.record) return;
  own_edges_.assign(edges_.begin(), edges_.end());
  edges_ = own_edges_;
}

void BackwardPass::seed(const Tensor& output, const Tensor& output_grad) {
  const Edge root = tape_.edge_to(output);
  if (!selection_ || leads_to_selected(root)) send("backward", 0, root, output_grad);
}

void BackwardPass::run(const GradHook& hook) {
  const std::vector<bool> completes_leaf = hook ? first_uses_of_leaves() : std::vector<bool>();
  for (std::size_t index = end_.node; index-- > start_.node;) {
    run_node(index);
    const std::size_t first_edge = tape_.nodes_[index].first_edge - start_.edge;
    for (std::size_t edge = edges_.size(); hook && edge-- > first_edge;) {
      if (completes_leaf[edge]) hook(edges_[edge].leaf);
    }
    edges_ = edges_.first(first_edge);
  }
}

/// For each edge, whether it is the earliest to its leaf, and so the last that the pass takes.
std::vector<bool> BackwardPass::first_uses_of_leaves() const {
  std::unordered_set<const TensorImpl*> seen;
  std::vector<bool> first;
  first.reserve(edges_.size());
  for (const Edge& edge : edges_) first.push_back(edge.leaf.defined() && seen.insert(&edge.leaf.impl()).second);
  return first;
}

void BackwardPass::run_node(std::size_t index) {
  const std::size_t first_slot = tape_.nodes_[index].first_slot;
  for (std::size_t slot = first_slot; !partial_.empty() && slot < start_.slot + grads_.size(); ++slot) {
    grad_of(static_cast<int64_t>(slot));
  }
  const std::span<const Tensor> grads = std::span(grads_).subspan(first_slot - start_.slot);
  const std::span<const Edge> edges = edges_.subspan(tape_.nodes_[index].first_edge - start_.edge);
  for (std::size_t i = 0; selection_ && i < grads.size(); ++i) {
    const auto selected = selection_->slot_grads.find(static_cast<int64_t>(first_slot + i));
    if (selected != selection_->slot_grads.end()) selected->second = grads[i];
  }
  const std::string name = tape_.nodes_[index].name;
  const backend::Trace trace(name);
  std::vector<Tensor> input_grads;
  const std::optional<Slice> slice = grads.empty() ? std::nullopt : tape_.slots_[first_slot].slice;
  if (slice && grads[0].defined() && edges[0].slot >= 0 && !options_.record) {
    send_slice(edges[0].slot, *slice, grads[0]);
  } else if (std::ranges::any_of(grads, &Tensor::defined) && std::ranges::any_of(edges, &Edge::needed)) {
    try {
      input_grads = call(index, {.grads = grads, .edges = edges, .is_retained = options_.retain, .pass = this});
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      fail("backward of {}: {}", name, error.what());
    }
    if (input_grads.size() != edges.size()) {
      fail("backward of {}: returned {} gradients, but needs one for each of {} inputs", name, input_grads.size(),
           edges.size());
    }
  }
  // Let go of the saved tensors and of dy first: a gradient with a single owner is used without a copy.
  if (!options_.retain) tape_.nodes_[index].backward = nullptr;
  grads_.resize(first_slot - start_.slot);
  for (std::size_t i = 0; i < input_grads.size(); ++i) send(name, i, edges[i], std::move(input_grads[i]));
}

std::vector<Tensor> BackwardPass::call(std::size_t index, BackwardContext context) {
  if (!tape_.nodes_[index].backward) tape_.recompute(index, options_.retain);
  return options_.record ? tape_.call_recorded(index, context) : tape_.nodes_[index].backward(context);
}

void BackwardPass::send(std::string_view name, std::size_t input, const Edge& edge, Tensor grad) {
  if (!grad.defined() || !edge.needed()) return;
  const bool to_leaf = edge.leaf.defined();
  const Shape& shape = to_leaf ? edge.leaf.impl().shape : tape_.slots_[edge.slot].shape;
  const TensorOptions options = to_leaf ? edge.leaf.options() : tape_.slots_[edge.slot].options;
  if (grad.shape() != shape || grad.device() != options.device) {
    fail("backward of {}: the gradient of input {} is {} on {}, but needs to be {} on {}", name, input, grad.shape(),
         grad.device(), shape, options.device);
  }
  const Layout layout = to_leaf ? layout_of(edge.leaf) : tape_.slots_[edge.slot].layout;
  if (grad.dtype() != options.dtype) grad = recorded_copy("to", layout, grad, options);
  if (layout == Layout::channels_last) grad = with_channels_last(grad);
  if (!to_leaf) return accumulate(grad_of(edge.slot), std::move(grad));
  if (selection_) return accumulate(selection_->leaf_grads[&edge.leaf.impl()], std::move(grad));

  const auto lock = lock_grad(edge.leaf);
  Tensor& total = grad_to_read(edge.leaf);
  // The lock orders the threads, but the additions that they have queued may be on streams of their own.
  if (total.defined() && total.impl().storage->block) {
    backend_of(total).allocator().follow_users(*total.impl().storage->block);
  }
  accumulate(total, std::move(grad));
  make_unshared(total, layout);
}

Tensor& BackwardPass::grad_of(int64_t slot) {
  Tensor& grad = grads_[slot - start_.slot];
  if (partial_.empty()) return grad;
  if (auto partial = partial_.extract(slot)) grad = std::move(partial.mapped()).finish();
  return grad;
}

void BackwardPass::send_slice(int64_t slot, const Slice& slice, const Tensor& part) {
  const TapeImpl::Slot& whole = tape_.slots_[slot];
  if (!grads_[slot - start_.slot].defined()) {
    const auto [partial, is_first] = partial_.try_emplace(slot, whole.shape, whole.layout, slice, part);
    if (is_first || partial->second.extend(slice, part)) return;
  }
  Tensor& total = grad_of(slot);
  make_unshared(total, whole.layout);
  const Tensor place = make_tensor(slice_view(total, slice));
  map_into(place.impl(), MapOp::add, total.dtype(), {place, part});
}

Tensor BackwardPass::claim_place(const Edge& edge, Suits suits) {
  if (options_.record || edge.slot < 0 || (selection_ && selection_->slot_grads.contains(edge.slot))) return {};
  const std::optional<Slice>& slice = tape_.slots_[edge.slot].slice;
  if (!slice) return {};
  const auto next_node =
      std::ranges::upper_bound(tape_.nodes_, static_cast<std::size_t>(edge.slot), {}, &TapeImpl::Node::first_slot);
  const int64_t slot = edges_[std::prev(next_node)->first_edge - start_.edge].slot;
  if (slot < 0 || grads_[slot - start_.slot].defined()) return {};
  const TapeImpl::Slot& whole = tape_.slots_[slot];
  if (whole.layout != Layout::row_major) return {};
  return partial_.try_emplace(slot, whole.shape, whole.options, *slice).first->second.claim(*slice, suits);
}

void BackwardPass::accumulate(Tensor& total, Tensor grad) const {
  if (!total.defined()) {
    total = std::move(grad);
  } else if (!options_.record && can_overwrite(total, layout_of(total))) {
    map_into(total.impl(), MapOp::add, total.dtype(), {total, grad});
    ++total.impl().storage->version;
  } else {
    total = total + grad;
  }
}

void BackwardPass::select(std::span<const Tensor> inputs) {
  Selection& selection = selection_.emplace();
  selection.leads_there.resize(grads_.size());
  for (const Tensor& input : inputs) {
    const Edge& edge = selection.inputs.emplace_back(tape_.edge_to(input));
    if (edge.leaf.defined()) selection.leaf_grads[&edge.leaf.impl()] = {};
    if (edge.slot < 0) continue;
    selection.slot_grads[edge.slot] = {};
    selection.leads_there[edge.slot - start_.slot] = true;
  }
  if (own_edges_.empty()) own_edges_.assign(edges_.begin(), edges_.end());
  edges_ = own_edges_;
  for (std::size_t index = start_.node; index < end_.node; ++index) {
    const TapeImpl::Position first = tape_.position_of(index), next = tape_.position_of(index + 1);
    bool leads_there = false;
    for (Edge& edge : std::span(own_edges_).subspan(first.edge - start_.edge, next.edge - first.edge)) {
      if (!leads_to_selected(edge)) edge = {};
      leads_there = leads_there || edge.needed();
    }
    for (std::size_t slot = first.slot; leads_there && slot < next.slot; ++slot) {
      selection.leads_there[slot - start_.slot] = true;
    }
  }
}

bool BackwardPass::leads_to_selected(const Edge& edge) const {
  if (!selection_) return false;
  if (edge.leaf.defined()) return selection_->leaf_grads.contains(&edge.leaf.impl());
  return edge.slot >= static_cast<int64_t>(start_.slot) && selection_->leads_there[edge.slot - start_.slot];
}

std::vector<Tensor> BackwardPass::take_selected() {
  std::vector<Tensor> grads;
  if (!selection_) return grads;
  for (const Edge& edge : selection_->inputs) {
    grads.push_back(edge.leaf.defined() ? selection_->leaf_grads[&edge.leaf.impl()]
                                        : selection_->slot_grads[edge.slot]);
  }
  selection_.reset();
  return grads;
}

}  // namespace norma::detail
