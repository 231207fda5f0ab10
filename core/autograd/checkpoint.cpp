// Activation checkpointing. The function's nodes go on the tape as usual, but without their backward functions, which
// are what holds the activations. When a backward pass reaches one, the function runs again and fills them in.
#include <algorithm>
#include <norma/create.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/tensor/random.hpp"

namespace norma::detail {
namespace {

/// The random states of some devices, as they were when it was made.
class RandomSnapshot {
 public:
  explicit RandomSnapshot(const std::vector<Device>& devices) {
    for (const Device device : devices) states_.emplace_back(device, rng_state_on(device));
  }
  void restore() const {
    for (const auto& [device, state] : states_) set_rng_state(device, state);
  }

 private:
  std::vector<std::pair<Device, Tensor>> states_;
};

/// Those of the inputs, and the CPU, which a function can use unless it is being captured.
std::vector<Device> devices_of_checkpoint(const std::vector<Tensor>& inputs) {
  std::vector<Device> devices;
  const auto add = [&](Device device) {
    if (std::ranges::find(devices, device) == devices.end()) devices.push_back(device);
  };
  for (const Tensor& input : inputs) {
    if (input.defined()) add(input.device());
  }
  if (std::ranges::none_of(devices, [](Device device) { return backend::backend_of(device).is_capturing(); })) {
    add(Device::cpu());
  }
  return devices;
}

[[noreturn]] void fail_to_repeat(std::string_view difference) {
  fail(
      "checkpoint: the function's second run differs from its first, because {}; it needs to do the same work on the "
      "same tensors, so capture them by value or pass them as inputs",
      difference);
}

}  // namespace

void run_checkpointed(const std::function<void()>& first, std::function<void()> again,
                      const std::vector<Tensor>& inputs) {
  TapeImpl* tape = recording_tape();
  if (tape == nullptr || !tape->can_checkpoint()) return first();
  const std::vector<Device> devices = devices_of_checkpoint(inputs);
  std::vector<Saved> saved(inputs.size());
  std::ranges::transform(inputs, saved.begin(), [](const Tensor& input) { return save(input); });
  auto repeat = [again = std::move(again), saved = std::move(saved), devices, random = RandomSnapshot(devices),
                 autocast = scope_state().autocast] {
    for (const Saved& input : saved) (void)input.get();
    const ScopeGuard as_before({.autocast = autocast, .ends_autocast = true});
    const RandomSnapshot present(devices);
    random.restore();
    again();
    present.restore();
  };
  tape->checkpoint(first, std::move(repeat), devices);
}

void TapeImpl::run_as(CheckpointRun& run, const std::function<void()>& function) {
  checkpoint_run_ = &run;
  try {
    function();
  } catch (...) {
    checkpoint_run_ = nullptr;
    throw;
  }
  checkpoint_run_ = nullptr;
}

void TapeImpl::checkpoint(const std::function<void()>& first, std::function<void()> again,
                          const std::vector<Device>& devices) {
  const Position start = end();
  CheckpointRun run;
  run_as(run, first);
  for (const Slot& slot : std::span(slots_).subspan(start.slot)) {
    if (std::ranges::find(devices, slot.options.device) != devices.end()) continue;
    fail("checkpoint: the function works on {}, but needs an input there to repeat its random numbers",
         slot.options.device);
  }
  if (nodes_.size() > start.node) checkpoints_.push_back({start.node, nodes_.size(), run.versions, std::move(again)});
}

void TapeImpl::recompute(std::size_t node, bool is_retained) {
  const auto found = std::find_if(checkpoints_.rbegin(), checkpoints_.rend(),
                                  [&](const Checkpoint& c) { return c.first_node <= node && node < c.end_node; });
  if (found == checkpoints_.rend()) fail("checkpoint: the function threw, but needs to finish to have a gradient");
  const Checkpoint checkpoint = std::move(*found);
  checkpoints_.erase(std::next(found).base());

  const backend::Trace trace("checkpoint");
  const ScopeGuard recording({.tape = this});
  CheckpointRun run{.is_second = true, .next_node = checkpoint.first_node, .end_node = checkpoint.end_node};
  run_as(run, checkpoint.again);
  if (run.next_node != run.end_node) fail_to_repeat(fmt::format("it lacks {}", nodes_[run.next_node].name));
  if (run.versions != checkpoint.versions) fail_to_repeat("a tensor that it reads was changed in place");
  // The pass has gone by the later nodes already.
  for (std::size_t later = node + 1; !is_retained && later < checkpoint.end_node; ++later) {
    nodes_[later].backward = nullptr;
  }
}

void TapeImpl::refill(CheckpointRun& run, std::string_view name, std::span<Tensor> results,
                      std::span<const Tensor> inputs, FullBackward backward) {
  if (run.next_node == run.end_node) fail_to_repeat(fmt::format("it adds {}", name));
  const Position first = position_of(run.next_node), next = position_of(run.next_node + 1);
  Node& node = nodes_[run.next_node++];
  if (node.name != name || next.edge - first.edge != inputs.size() || next.slot - first.slot != results.size()) {
    fail_to_repeat(fmt::format("it has {} in the place of {}", name, node.name));
  }
  const auto leaf_of = [](const Edge& edge) { return edge.leaf.defined() ? &edge.leaf.impl() : nullptr; };
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Edge edge = edge_to(inputs[i]);
    if (edge.slot != edges_[first.edge + i].slot || leaf_of(edge) != leaf_of(edges_[first.edge + i])) {
      fail_to_repeat(fmt::format("{} has another input", name));
    }
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    Slot& slot = slots_[first.slot + i];
    if (results[i].shape() != slot.shape || results[i].dtype() != slot.options.dtype) {
      fail_to_repeat(fmt::format("{} has a result of another shape or dtype", name));
    }
    slot.given = &results[i].impl();
    detach_if_shared(results[i]);
    stamp(results[i], freed_slots_ + static_cast<int64_t>(first.slot + i));
  }
  node.backward = std::move(backward);
}

}  // namespace norma::detail
