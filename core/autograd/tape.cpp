#include "core/autograd/tape.hpp"

#include <algorithm>
#include <atomic>

#include "core/base/trace.hpp"
#include "core/tensor/capture_record.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

std::uint64_t new_tape_id() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

bool can_overwrite(const Tensor& tensor) { return tensor.is_sole_owner() && tensor.is_contiguous(); }

bool views_leaf(const Tensor& result, const Tensor& input) {
  if (!input.defined()) return false;
  const TensorImpl& source = input.impl();
  return (source.is_leaf || source.views_leaf) && source.storage == result.impl().storage;
}

void add_in_place(const Tensor& total, const Tensor& grad) {
  map_into(total.impl(), MapOp::add, total.dtype(), {total, grad});
  ++total.impl().storage->version;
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
                   FullBackward backward) {
  const bool adds_node =
      std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) { return needs_grad(input); });
  for (const Tensor& input : inputs) {
    const Cut cut = cut_of(input);
    if (cut == Cut::none) continue;
    if (adds_node) {
      cuts_.push_back({nodes_.size(), cut});
    } else {
      for (const Tensor& result : results) stamp(result, static_cast<int64_t>(cut));
    }
  }
  if (!adds_node) return;
  nodes_.push_back({std::string(name), edges_.size(), slots_.size(), std::move(backward)});
  for (const Tensor& input : inputs) edges_.push_back(edge_to(input));
  for (const Tensor& result : results) {
    stamp(result, freed_slots_ + std::ssize(slots_));
    result.impl().views_leaf =
        std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) { return views_leaf(result, input); });
    slots_.push_back({result.shape(), result.options()});
  }
}

void TapeImpl::stamp(const Tensor& result, int64_t slot) const {
  TensorImpl& impl = result.impl();
  if (!is_floating(impl.dtype)) return;
  impl.tape = id_;
  impl.slot = slot;
  impl.version = impl.storage->version;
  impl.is_frozen = false;
}

void TapeImpl::backward(const Tensor& output, const Tensor& output_grad, const GradHook& hook) {
  const Edge root = edge_to(output);
  if (!root.needed()) {
    if (output.impl().tape == 0 || cut_of(output) == Cut::copied) {
      fail(
          "backward: got an output with no history, but needs one that was computed, while this tape was "
          "recording, from a tensor that requires a gradient");
    }
    fail("backward: got a result of another tape, or of one that backward has emptied, but needs one of this tape");
  }
  const backend::Trace trace("backward");
  const NoGrad paused;
  try {
    warn_of_cuts(output);
    grads_.resize(slots_.size());
    send("backward", 0, root, output_grad);
    const std::vector<bool> completes_leaf = hook ? first_uses_of_leaves() : std::vector<bool>();
    while (!nodes_.empty()) {
      const std::size_t first_edge = nodes_.back().first_edge;
      run_last_node();
      for (; edges_.size() > first_edge; edges_.pop_back()) {
        if (hook && completes_leaf[edges_.size() - 1]) hook(edges_.back().leaf);
      }
    }
  } catch (...) {
    clear();
    throw;
  }
  clear();
}

/// For each edge, whether it is the earliest to its leaf, and so the last that backward passes.
std::vector<bool> TapeImpl::first_uses_of_leaves() const {
  std::unordered_set<const TensorImpl*> seen;
  std::vector<bool> first;
  first.reserve(edges_.size());
  for (const Edge& edge : edges_) first.push_back(edge.leaf.defined() && seen.insert(&edge.leaf.impl()).second);
  return first;
}

void TapeImpl::run_last_node() {
  Node node = std::move(nodes_.back());
  nodes_.pop_back();
  const backend::Trace trace(node.name);
  const BackwardContext context{std::span(grads_).subspan(node.first_slot), std::span(edges_).subspan(node.first_edge)};
  std::vector<Tensor> input_grads;
  if (std::any_of(context.grads.begin(), context.grads.end(), [](const Tensor& grad) { return grad.defined(); })) {
    try {
      input_grads = node.backward(context);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      fail("backward of {}: {}", node.name, error.what());
    }
    if (input_grads.size() != context.edges.size()) {
      fail("backward of {}: returned {} gradients, but needs one for each of {} inputs", node.name, input_grads.size(),
           context.edges.size());
    }
  }
  // Let go of the saved tensors and of dy first: a gradient with a single owner is used without a copy.
  node.backward = nullptr;
  grads_.resize(node.first_slot);
  for (std::size_t i = 0; i < input_grads.size(); ++i) send(node.name, i, context.edges[i], std::move(input_grads[i]));
}

void TapeImpl::send(std::string_view name, std::size_t input, const Edge& edge, Tensor grad) {
  if (!grad.defined() || !edge.needed()) return;
  const bool to_leaf = edge.leaf.defined();
  const Slot expected = to_leaf ? Slot{edge.leaf.shape(), edge.leaf.options()} : slots_[edge.slot];
  if (grad.shape() != expected.shape || grad.device() != expected.options.device) {
    fail("backward of {}: the gradient of input {} is {} on {}, but needs to be {} on {}", name, input, grad.shape(),
         grad.device(), expected.shape, expected.options.device);
  }
  if (grad.dtype() != expected.options.dtype) grad = copy_of(grad, expected.options);

  const auto lock = to_leaf ? lock_grad(edge.leaf) : std::unique_lock<std::mutex>();
  Tensor& total = to_leaf ? grad_to_read(edge.leaf) : grads_[edge.slot];
  // The lock orders the threads, but the additions that they have queued may be on streams of their own.
  if (to_leaf && total.defined() && total.impl().storage->block) {
    backend_of(total).allocator().follow_users(*total.impl().storage->block);
  }
  if (!total.defined()) {
    // Users change a leaf's gradient in place, so it shares its buffer with nothing.
    total = !to_leaf || can_overwrite(grad) ? std::move(grad) : copy_of(grad, expected.options);
  } else if (can_overwrite(total)) {
    add_in_place(total, grad);
  } else {
    total = map_like(total, MapOp::add, {total, grad});
  }
}

void TapeImpl::clear() {
  pass_ = new_tape_id();
  freed_slots_ += std::ssize(slots_);
  cuts_.clear();
  nodes_.clear();
  edges_.clear();
  slots_.clear();
  grads_.clear();
}

}  // namespace norma::detail
