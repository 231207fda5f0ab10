// Activation checkpointing. The function's nodes go on the tape as usual, and then lose their backward functions, which
// are what holds the activations. When a backward pass reaches one, the function runs again and fills them in.
#include <algorithm>
#include <norma/ops.hpp>
#include <norma/ops/checkpoint.hpp>
#include <utility>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/tensor/random.hpp"

namespace norma::detail {
namespace {

[[noreturn]] void fail_to_repeat(std::string_view difference) {
  fail(
      "checkpoint: the function's second run differs from its first, because {}; it needs to do the same work on the "
      "same values, so capture them by value or pass them as inputs",
      difference);
}

/// Whether two results differ by more than the order of a kernel's atomic additions can explain.
bool results_differ(const Tensor& first, const Tensor& second) {
  if (!first.defined() || !second.defined() || backend_of(first).is_capturing()) return false;
  const auto squares = [](const Tensor& x) { return sum(x * x).item<double>(); };
  const Tensor wide = first.to(DType::f64);
  return squares(wide - second) > (size_of(first.dtype()) == 2 ? 1e-4 : 1e-6) * squares(wide);
}

}  // namespace

void run_checkpointed(const std::function<void()>& first, std::function<void()> again,
                      const std::vector<Tensor>& inputs) {
  TapeImpl* tape = recording_tape();
  if (tape == nullptr || !tape->can_checkpoint()) return first();
  std::vector<Saved> saved(inputs.size());
  std::ranges::transform(inputs, saved.begin(), [](const Tensor& input) { return save(input); });
  const auto draws = std::make_shared<Draws>();
  auto repeat = [again = std::move(again), saved = std::move(saved), draws, autocast = scope_state().autocast] {
    for (const Saved& input : saved) (void)input.get();
    const ScopeGuard as_before({.autocast = autocast, .ends_autocast = true});
    const Setting repeated = draws->start();
    again();
  };
  const Setting kept = draws->start();
  tape->checkpoint(first, std::move(repeat));
}

Tensor TapeImpl::run_once(const std::function<void()>& function, bool is_second) {
  const Setting run = start_checkpoint_run(is_second);
  const Setting inside(activity_, {.in_checkpoint = true});
  function();
  return activity_.last_result;
}

void TapeImpl::checkpoint(const std::function<void()>& first, std::function<void()> again) {
  const Position start = end();
  Tensor last = run_once(first, /*is_second=*/false);
  if (last.defined()) last = copy_of(last, last.options());
  if (last.defined() && activity_.in_checkpoint) activity_.last_result = last;
  const auto checkpoint = std::make_shared<const Checkpoint>(Checkpoint{start, end(), std::move(again), last});
  for (std::size_t node = start.node; node < checkpoint->end.node; ++node) nodes_[node].forget(checkpoint);
}

void TapeImpl::recompute(std::size_t node, bool is_retained) {
  const std::shared_ptr<const Checkpoint> checkpoint = nodes_[node].checkpoint;
  const backend::Trace trace("checkpoint");
  const ScopeGuard recording({.tape = this});
  const Setting from_its_start(replay_, Replay{checkpoint->start, checkpoint->end});
  const Tensor last = run_once(checkpoint->again, /*is_second=*/true);
  if (end().node != checkpoint->end.node) fail_to_repeat(fmt::format("it lacks {}", nodes_[end().node].name));
  if (results_differ(checkpoint->last_result, last)) {
    fail_to_repeat("it gives other values: a kernel of your own, or memory that it reads, has changed");
  }
  // The pass has gone by the later nodes already.
  for (std::size_t later = node + 1; !is_retained && later < checkpoint->end.node; ++later) nodes_[later].forget();
}

void TapeImpl::repeat_node(std::string_view name, FullBackward backward) {
  Position& next = replay_->next;
  if (next.node == replay_->end.node) fail_to_repeat(fmt::format("it adds {}", name));
  Node& node = nodes_[next.node++];
  if (node.name != name || node.first_edge != next.edge || node.first_slot != next.slot) {
    fail_to_repeat(fmt::format("it has {} in the place of {}", name, node.name));
  }
  node.backward = std::move(backward);
  node.checkpoint = nullptr;
}

void TapeImpl::repeat_edge(const Edge& edge) {
  const auto target = [](const Edge& e) { return std::pair(e.slot, e.leaf.defined() ? &e.leaf.impl() : nullptr); };
  const std::size_t index = replay_->next.edge++;
  if (index < replay_->end.edge && target(edge) == target(edges_[index])) return;
  fail_to_repeat(fmt::format("{} has another input", nodes_[end().node - 1].name));
}

void TapeImpl::repeat_slot(const Slot& slot) {
  const std::size_t index = replay_->next.slot++;
  const std::string& name = nodes_[end().node - 1].name;
  if (index >= replay_->end.slot || slot.shape != slots_[index].shape ||
      slot.options.dtype != slots_[index].options.dtype) {
    fail_to_repeat(fmt::format("{} has a result of another shape or dtype", name));
  }
  if (slot.fingerprint != slots_[index].fingerprint) {
    fail_to_repeat(fmt::format(
        "{} gives other values: a tensor that it reads was changed in place, or a tensor or a number was replaced",
        name));
  }
  slots_[index].given = slot.given;
}

}  // namespace norma::detail
