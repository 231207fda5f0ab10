#include "core/autograd/tape.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/autograd/pass.hpp"
#include "core/base/trace.hpp"

namespace norma::detail {
namespace {

constinit std::atomic<std::uint64_t> last_tape_id = 0;
constinit std::atomic<int> live_tapes = 0;

void check_loss_scale(double scale, const Tensor& loss) {
  if (!(scale > 0) || std::isinf(scale)) fail("backward: loss_scale is {}, but needs to be finite and above 0", scale);
  if (loss.dtype() == DType::f16 && scale > 65504) {
    fail("backward: loss_scale is {}, but an f16 loss needs at most 65504; compute the loss in f32", scale);
  }
}

}  // namespace

TapeImpl::TapeImpl() : id_(++last_tape_id), pass_(id_) {
  ++live_tapes;
  edges_.reserve(8);  // a short tape would spend more time on growing
}
TapeImpl::~TapeImpl() { --live_tapes; }
int TapeImpl::count() { return live_tapes; }
std::uint64_t TapeImpl::present_epoch() { return last_tape_id; }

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
                   FullBackward backward, const RecordOptions& options) {
  const bool adds_node =
      std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) { return needs_grad(input); });
  const auto note_cut = [&](Cut cut) {
    if (adds_node && !replay_) cuts_.push_back({nodes_.size() - 1, cut});
  };
  if (adds_node) add_node(name, std::move(backward), options.twice_differentiable);
  Cut inherited = Cut::none;
  std::uint64_t read = 0;
  for (const Tensor& input : inputs) {
    if (adds_node) add_edge(edge_to(input));
    if (activity_.in_checkpoint) read = fingerprint(read, input);
    if (const Cut cut = cut_of(input); cut != Cut::none) note_cut(inherited = cut);
  }
  for (Tensor& result : results) {
    const TensorImpl* given = &result.impl();
    detach_if_shared(result);
    note_sources(result, inputs);
    if (adds_node) {
      add_slot(result, given, activity_.in_checkpoint ? fingerprint(read, result) : 0);
      if (activity_.in_checkpoint && fingerprints_are_unsure()) activity_.last_result = result.detach();
      if (result.dtype() == DType::f16 && scope_state().autocast == DType::f16) note_cut(Cut::underflow);
    } else if (inherited != Cut::none || comes_from_leaf(result)) {
      stamp(result, static_cast<int64_t>(inherited));
    }
  }
}

void TapeImpl::add_node(std::string_view name, FullBackward backward, bool is_twice_differentiable) {
  if (replay_) return repeat_node(name, std::move(backward));
  nodes_.push_back({std::string(name), edges_.size(), slots_.size(), std::move(backward), is_twice_differentiable});
}

void TapeImpl::add_edge(Edge edge) { replay_ ? repeat_edge(edge) : edges_.push_back(std::move(edge)); }

void TapeImpl::add_slot(const Tensor& result, const TensorImpl* given, std::uint64_t fingerprint) {
  stamp(result, freed_slots_ + static_cast<int64_t>(end().slot));
  const Slot slot{result.shape(), result.options(), layout_of(result), given, fingerprint};
  replay_ ? repeat_slot(slot) : slots_.push_back(slot);
}

TapeImpl::Position TapeImpl::position_of(std::size_t node) const {
  if (node == nodes_.size()) return {node, edges_.size(), slots_.size()};
  return {node, nodes_[node].first_edge, nodes_[node].first_slot};
}

Tensor TapeImpl::sliceable(const Tensor& tensor) {
  if (!tensor.impl().is_leaf || !needs_grad(tensor)) return tensor;
  Tensor& whole = sliceable_[&tensor.impl()];
  // If a checkpoint's first run has made it, the second one makes it too.
  if (!whole.defined() || whole.impl().storage != tensor.impl().storage ||
      std::cmp_greater_equal(edge_to(whole).slot, end().slot)) {
    whole = record_unary("slice", make_tensor(tensor.impl()), tensor, std::identity());
  }
  return whole;
}

void TapeImpl::note_slice(const Tensor& result, const Slice& slice) {
  if (is_result(result.impl())) slots_[edge_to(result).slot].slice = slice;
}

void TapeImpl::note_takes_narrow(const Tensor& result) {
  if (is_result(result.impl())) slots_[edge_to(result).slot].takes_narrow = true;
}

const FullBackward* TapeImpl::last_backward_of(const Tensor& result) const {
  if (!is_result(result.impl()) || !std::cmp_equal(edge_to(result).slot + 1, end().slot)) return nullptr;
  const Node& last = nodes_[end().node - 1];
  return last.first_slot + 1 == end().slot ? &last.backward : nullptr;
}

void TapeImpl::stamp(const Tensor& result, int64_t slot) const {
  TensorImpl& impl = result.impl();
  if (!is_floating(impl.dtype)) return;
  impl.tape = id_;
  impl.slot = slot;
  if (slot >= 0) impl.epoch = present_epoch();
  impl.version = impl.storage->version;
  impl.is_frozen = false;
}

std::vector<Tensor> TapeImpl::backward(const Tensor& output, const Tensor& output_grad, const BackwardOptions& options,
                                       const std::vector<Tensor>* inputs) {
  if (activity_.in_backward) fail("backward: this tape is in a backward pass already, but needs to finish that first");
  if (!needs_grad(output)) {
    if (output.impl().slot < 0 || cut_of(output) == Cut::copied) {
      fail(
          "backward: got an output with no history, but needs one that was computed, while this tape was "
          "recording, from a tensor that requires a gradient");
    }
    fail("backward: got a result of another tape, or of one that backward has emptied, but needs one of this tape");
  }
  if (options.loss_scale) check_loss_scale(*options.loss_scale, output);
  const backend::Trace trace("backward");
  const ScopeGuard recording({.tape = options.record ? this : nullptr});
  // A recorded pass calls operations where the usual one runs kernels in the dtypes of the forward pass.
  std::optional<ScopeGuard> no_autocast;
  if (options.record) no_autocast.emplace(Scope{.ends_autocast = true});
  // A checkpoint needs its nodes after a pass that its function has made.
  const bool in_checkpoint = activity_.in_checkpoint;
  const Setting running(activity_.in_backward, true);
  std::vector<Tensor> grads;
  try {
    refuse_cuts(output, options.loss_scale.has_value());
    BackwardPass pass(*this, {options.retain || in_checkpoint, options.record, options.loss_scale});
    if (inputs != nullptr) pass.select(*inputs);
    pass.seed(output, output_grad);
    pass.run(options.hook);
    grads = pass.take_selected();
    for (std::size_t i = 0; i < grads.size(); ++i) make_unshared(grads[i], layout_of((*inputs)[i]));
  } catch (...) {
    if (!in_checkpoint) clear();
    throw;
  }
  if (!options.retain && !options.record && !in_checkpoint) clear();
  return grads;
}

std::vector<bool> TapeImpl::reached_nodes(const Tensor& output) const {
  std::vector<bool> nodes(nodes_.size()), slots(slots_.size());
  if (const int64_t root = edge_to(output).slot; root >= 0) slots[root] = true;
  for (std::size_t node = nodes_.size(); node-- > 0;) {
    const Position first = position_of(node), next = position_of(node + 1);
    for (std::size_t slot = first.slot; slot < next.slot; ++slot) nodes[node] = nodes[node] || slots[slot];
    for (std::size_t edge = first.edge; nodes[node] && edge < next.edge; ++edge) {
      if (edges_[edge].slot >= 0) slots[edges_[edge].slot] = true;
    }
  }
  return nodes;
}

std::vector<Tensor> TapeImpl::other_leaves_of(const Tensor& output, const std::vector<Tensor>& known) const {
  std::unordered_set<const TensorImpl*> seen;
  for (const Tensor& leaf : known) seen.insert(&leaf.impl());
  std::vector<Tensor> leaves;
  const auto follow = [&](const Edge& edge) {
    if (edge.leaf.defined() && seen.insert(&edge.leaf.impl()).second) leaves.push_back(edge.leaf);
  };
  follow(edge_to(output));
  const std::vector<bool> reached = reached_nodes(output);
  for (std::size_t node = nodes_.size(); node-- > 0;) {
    const Position first = position_of(node), next = position_of(node + 1);
    for (std::size_t edge = first.edge; reached[node] && edge < next.edge; ++edge) follow(edges_[edge]);
  }
  return leaves;
}

bool TapeImpl::is_sole_owner(const Saved& saved) {
  if (!saved.tensor_.defined()) return false;
  const Storage& storage = *saved.tensor_.impl().storage;
  // The buffer's two owners are the two handles of the Saved.
  return saved.tensor_.impl_.use_count() == 1 && saved.origin_.impl_.use_count() == 1 &&
         saved.origin_.impl().storage.get() == &storage && saved.tensor_.impl().storage.use_count() == 2 &&
         storage.block != nullptr;
}

void TapeImpl::clear() {
  pass_ = ++last_tape_id;
  freed_slots_ += std::ssize(slots_);
  cuts_.clear();
  rounded_.clear();
  sliceable_.clear();
  nodes_.clear();
  edges_.clear();
  slots_.clear();
}

}  // namespace norma::detail
