#include "core/autograd/pass.hpp"

#include <algorithm>
#include <norma/ops.hpp>

#include "core/base/trace.hpp"
#include "core/ops/views.hpp"
#include "core/tensor/by_products.hpp"
#include "core/tensor/capture_record.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

/// A sum of 16-bit gradients goes on in f32 after this many additions, each of which may be off by 0.2% in bf16. So the
/// short sums of a usual model cost nothing more.
constexpr int kNarrowAdditions = 3;

}  // namespace

bool can_overwrite(const Tensor& tensor, Layout layout) { return tensor.is_sole_owner() && has_layout(tensor, layout); }

void make_unshared(Tensor& grad, Layout layout) {
  if (!grad.defined()) return;
  if (!can_overwrite(grad, layout)) grad = recorded_copy("clone", layout, grad, grad.options());
  drop_by_products(grad);
}

Tensor unrounded_values(const Tensor& rounded, const Tensor& master) {
  return where(eq(master.to(rounded.dtype()), rounded), master, rounded);
}

Tensor widened_sum(const Tensor& grad) {
  const Tensor& sum = grad.impl().unrounded;
  return sum.defined() ? unrounded_values(grad, sum) : grad.to(DType::f32);
}

void round_sum(Tensor& grad, DType dtype) {
  if (!grad.defined() || grad.dtype() == dtype) return;
  Tensor sum = std::exchange(grad, grad.to(dtype));
  grad.impl().unrounded = std::move(sum);
}

BackwardPass::BackwardPass(TapeImpl& tape, const BackwardOptions& options, TapeImpl::Position start)
    : tape_(tape),
      options_{.retain = options.retain || options.record, .record = options.record, .loss_scale = options.loss_scale},
      start_(start),
      end_(tape.end()),
      edges_(std::span(tape.edges_).subspan(start.edge, end_.edge - start.edge)),
      grads_(end_.slot - start.slot) {
  if (!options.record) return;
  own_edges_.assign(edges_.begin(), edges_.end());
  edges_ = own_edges_;
}

void BackwardPass::seed(const Tensor& output, const Tensor& output_grad) {
  const Edge root = tape_.edge_to(output);
  if (selection_ && !leads_to_selected(root)) return;
  const double scale = options_.loss_scale.value_or(1);
  send("backward", 0, root, scale == 1 ? output_grad : output_grad * scale);
}

Tensor BackwardPass::unscaled(Tensor grad) const {
  const double scale = options_.loss_scale.value_or(1);
  return scale == 1 || !grad.defined() ? std::move(grad) : grad.to(backend::wide_dtype(grad.dtype())) / scale;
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
  for (std::size_t slot = first_slot; slot < start_.slot + grads_.size(); ++slot) complete(slot);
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
  if (slice && grads[0].defined() && edges[0].slot >= 0) {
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
  if (!options_.retain) tape_.nodes_[index].forget();
  grads_.resize(first_slot - start_.slot);
  for (std::size_t i = 0; i < input_grads.size(); ++i) send(name, i, edges[i], std::move(input_grads[i]));
}

std::vector<Tensor> BackwardPass::call(std::size_t index, BackwardContext context) {
  // A checkpoint that runs again leaves the nodes of those inside it to them.
  while (tape_.nodes_[index].checkpoint) tape_.recompute(index, options_.retain);
  return options_.record ? tape_.call_recorded(index, context) : tape_.nodes_[index].backward(context);
}

void BackwardPass::send(std::string_view name, std::size_t input, const Edge& edge, Tensor grad) {
  if (!grad.defined() || !edge.needed()) return;
  const bool to_leaf = edge.leaf.defined();
  const Shape& shape = to_leaf ? edge.leaf.impl().shape : tape_.slots_[edge.slot].shape;
  const TensorOptions options = to_leaf ? edge.leaf.options() : tape_.slots_[edge.slot].options;
  if (grad.impl().shape != shape || grad.device() != options.device) {
    fail("backward of {}: the gradient of input {} is {} on {}, but needs to be {} on {}", name, input, grad.shape(),
         grad.device(), shape, options.device);
  }
  const Layout layout = to_leaf ? layout_of(edge.leaf) : tape_.slots_[edge.slot].layout;
  if (to_leaf) grad = unscaled(std::move(grad));
  if (grad.dtype() != options.dtype && !(size_of(grad.dtype()) == 2 && takes_narrow(edge))) {
    Tensor rounded = options_.record || to_leaf ? Tensor() : rounded_by_product(grad, options.dtype);
    grad = rounded.defined() ? std::move(rounded) : recorded_copy("to", layout, grad, options);
  }
  if (layout == Layout::channels_last) grad = with_channels_last(grad);
  if (!to_leaf) return accumulate(grad_of(edge.slot), std::move(grad));
  if (selection_) return accumulate(selection_->leaf_grads[&edge.leaf.impl()], std::move(grad));
  if (!is_changed_already(edge.leaf.impl().maker)) add_to_leaf(edge.leaf, std::move(grad));
}

void BackwardPass::add_to_leaf(const Tensor& leaf, Tensor grad) {
  const auto lock = lock_grad(leaf);
  Tensor& total = grad_to_read(leaf);
  // A sum that an earlier pass has begun may be of any length.
  if (size_of(leaf.dtype()) == 2) additions_.try_emplace(&total, total.defined() ? kNarrowAdditions : 0);
  // The lock orders the threads, but the additions that they have queued may be on streams of their own.
  if (total.defined() && total.impl().storage->block) {
    backend_of(total).allocator().follow_users(*total.impl().storage->block);
  }
  accumulate(total, std::move(grad));
  make_unshared(total, layout_of(leaf));
  if (options_.record) round_sum(total, leaf.dtype());  // which grad() would do with no tape to record it
}

Tensor& BackwardPass::grad_of(int64_t slot) {
  Tensor& grad = grads_[slot - start_.slot];
  if (partial_.empty()) return grad;
  if (auto partial = partial_.extract(slot)) grad = std::move(partial.mapped()).finish();
  return grad;
}

/// Makes one gradient, in the slot's dtype, of all that has reached the slot.
void BackwardPass::complete(std::size_t slot) {
  const auto index = static_cast<int64_t>(slot);
  if (const auto sliced = unjoined_.extract(index)) {
    send("slice", 0, {{}, index}, joined(Shape(tape_.slots_[slot].shape), tape_.slots_[slot].layout, sliced.mapped()));
  }
  Tensor& grad = grad_of(index);
  const DType dtype = tape_.slots_[slot].options.dtype;
  if (grad.defined() && grad.dtype() != dtype && !takes_narrow({{}, index})) grad = grad.to(dtype);
}

void BackwardPass::send_slice(int64_t slot, const Slice& slice, const Tensor& part) {
  if (options_.record) {
    unjoined_[slot].slices.push_back(slice);
    return unjoined_[slot].parts.push_back(part);
  }
  const TapeImpl::Slot& whole = tape_.slots_[slot];
  if (!grads_[slot - start_.slot].defined() && slice.step == 1) {
    const auto [partial, is_first] = partial_.try_emplace(slot, whole.shape, whole.layout, slice, part);
    if (is_first || partial->second.extend(slice, part)) return;
  }
  Tensor& total = grad_of(slot);
  if (!total.defined()) {
    total = joined(whole.shape, whole.layout, {{slice}, {part}});
    return;
  }
  count_addition(total, part.dtype());
  make_unshared(total, whole.layout);
  const Tensor place = make_tensor(slice_view(total, slice));
  map_into(place.impl(), MapOp::add, total.dtype(), {place, part});
}

Tensor BackwardPass::claim_place(const Edge& edge, Suits suits) {
  if (options_.record || edge.slot < 0 || (selection_ && selection_->slot_grads.contains(edge.slot))) return {};
  const std::optional<Slice>& slice = tape_.slots_[edge.slot].slice;
  if (!slice || slice->step != 1) return {};
  const int64_t slot = edges_behind(edge.slot)[0].slot;
  if (slot < 0 || grads_[slot - start_.slot].defined()) return {};
  const TapeImpl::Slot& whole = tape_.slots_[slot];
  if (whole.layout != Layout::row_major) return {};
  return partial_.try_emplace(slot, whole.shape, whole.options, *slice).first->second.claim(*slice, suits);
}

std::span<const Edge> BackwardPass::edges_behind(int64_t slot) const {
  const auto next =
      std::ranges::upper_bound(tape_.nodes_, static_cast<std::size_t>(slot), {}, &TapeImpl::Node::first_slot);
  return edges_.subspan(std::prev(next)->first_edge - start_.edge, next->first_edge - std::prev(next)->first_edge);
}

Tensor BackwardPass::claim_gradient(const Edge& edge, DType dtype, Layout layout) {
  if (options_.record || edge.slot < 0) return {};
  Tensor& total = grads_[edge.slot - start_.slot];
  if (!total.defined() || total.dtype() != dtype || !has_layout(total, layout)) return {};
  count_addition(total, dtype);
  return total.dtype() == dtype ? std::exchange(total, {}) : Tensor();
}

Tensor BackwardPass::claim_total(const Edge& edge, DType dtype, Layout layout) {
  if (edge.slot < 0) return {};
  const Tensor& so_far = grads_[edge.slot - start_.slot];
  Tensor total = so_far.defined() && so_far.is_sole_owner() ? claim_gradient(edge, dtype, layout) : Tensor();
  if (total.defined()) ++total.impl().storage->version;
  return total;
}

bool BackwardPass::takes_narrow(const Edge& edge) const {
  return !options_.record && edge.slot >= 0 && tape_.slots_[edge.slot].takes_narrow;
}

bool BackwardPass::goes_on_as(const Edge& edge, DType dtype) const {
  return edge.slot >= 0 && std::ranges::any_of(edges_behind(edge.slot), [&](const Edge& next) {
           return next.slot >= 0 && tape_.slots_[next.slot].options.dtype == dtype &&
                  tape_.slots_[next.slot].shape == tape_.slots_[edge.slot].shape;
         });
}

bool BackwardPass::hand_on(const Edge& edge, backend::MapOp slope) {
  if (options_.record || (selection_ && selection_->slot_grads.contains(edge.slot)) || grad_of(edge.slot).defined())
    return false;
  handed_slope_ = slope;
  return true;
}

void BackwardPass::count_addition(Tensor& total, DType added) {
  if (size_of(total.dtype()) == 2 && (size_of(added) > 2 || ++additions_[&total] > kNarrowAdditions))
    total = widened_sum(total);
}

void BackwardPass::accumulate(Tensor& total, Tensor grad) {
  if (total.defined()) count_addition(total, grad.dtype());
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
    const bool is_leaf = edge.leaf.defined();
    const Tensor grad =
        is_leaf ? selection_->leaf_grads[&edge.leaf.impl()] : unscaled(selection_->slot_grads[edge.slot]);
    grads.push_back(grad.defined() ? grad.to(is_leaf ? edge.leaf.dtype() : tape_.slots_[edge.slot].options.dtype)
                                   : grad);
  }
  selection_.reset();
  return grads;
}

}  // namespace norma::detail
