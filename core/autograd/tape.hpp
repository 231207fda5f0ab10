#pragma once

#include <norma/autograd.hpp>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "core/autograd/scopes.hpp"
#include "core/autograd/slices.hpp"

namespace norma::detail {

using FullBackward = std::function<std::vector<Tensor>(const BackwardContext&)>;

/// The last argument of `record` and `record_one`, for an operation that has a second derivative.
inline constexpr ops::RecordOptions kTwiceDifferentiable = {.twice_differentiable = true};

/// Nodes in the order of their recording, which backward walks in reverse. Nodes do not own one another, so a
/// long tape needs no recursion, to walk or to destroy.
class TapeImpl {
 public:
  /// A place on the tape, as the numbers of nodes, edges and slots before it.
  struct Position {
    std::size_t node, edge, slot;
  };

  TapeImpl();
  void restrict_to(const std::vector<Tensor>& leaves);

  bool needs_grad(const Tensor& tensor) const;
  /// Whether the tensor needs a gradient, or is a constant only because its path to a leaf has been cut.
  bool follows(const Tensor& tensor) const { return needs_grad(tensor) || cut_of(tensor) != Cut::none; }
  /// The number of the pass that is being recorded, if a copy of `source` would cut a path of that pass, and else 0.
  std::uint64_t pass_of(const Tensor& source) const;
  Position end() const { return {nodes_.size(), edges_.size(), slots_.size()}; }

  /// Ties `results` to a new node, unless no input needs a gradient. A handle that others hold is replaced first.
  void add(std::string_view name, std::span<Tensor> results, std::span<const Tensor> inputs, FullBackward backward,
           const ops::RecordOptions& options);
  /// Says that `result` is this slice of its node's only input, so that a pass can put its gradient in its place.
  void note_slice(const Tensor& result, const Slice& slice);
  /// Adds to the gradients of the leaves, or returns those of `inputs` if that is not null.
  std::vector<Tensor> backward(const Tensor& output, const Tensor& output_grad, const BackwardOptions& options,
                               const std::vector<Tensor>* inputs = nullptr, const GradHook& hook = {});

  /// The leaves that the gradient of `output` would reach. One may come several times.
  std::vector<Tensor> leaves_of(const Tensor& output) const;

  /// What `saved.get()` returns while this is the innermost tape.
  Tensor tied(const Saved& saved) const;
  static bool is_sole_owner(const Saved& saved);
  /// Stands in for one input of the node whose backward is being recorded: it has `values`, and that input's gradient.
  Tensor stand_in(std::size_t input, const Tensor& values);

  /// The copies in a product's dtype that this pass has made of recorded tensors, by the buffer of the original. The
  /// nodes keep them alive, so a weight that is used many times is rounded once.
  struct Rounded {
    std::weak_ptr<Storage> original, copy;  // the first keeps its address from being reused
    std::uint64_t version;
    View original_view, copy_view;  // without their buffers
  };
  std::unordered_multimap<const Storage*, Rounded>& rounded() { return rounded_; }

  bool can_checkpoint() const { return !in_backward_ && checkpoint_run_ == nullptr; }
  void checkpoint(const std::function<void()>& first, std::function<void()> again, const std::vector<Device>& devices);

 private:
  friend class BackwardPass;

  struct Node {
    std::string name;
    std::size_t first_edge, first_slot;  // each run ends where the next node's begins
    FullBackward backward;
    bool is_twice_differentiable;
  };
  struct Slot {
    Shape shape;
    TensorOptions options;
    Layout layout;
    const TensorImpl* given;  // the handle that `record` got, which is only compared
    std::optional<Slice> slice = {};
  };

  /// A run of nodes that have no backward functions until `again` has repeated their operations.
  struct Checkpoint {
    std::size_t first_node, end_node;
    std::uint64_t versions;
    std::function<void()> again;
  };
  struct CheckpointRun {
    bool is_second = false;
    std::size_t next_node = 0, end_node = 0;  // of the second run
    std::uint64_t versions = 0;               // the sum of those of its nodes' inputs
  };

  /// Why the gradient that reaches a tensor would not go on as its values came. A constant that is computed from a
  /// freed or a copied one has that reason in place of a slot.
  enum class Cut : std::int8_t { none = -1, freed = -2, copied = -3, overwritten = -4 };
  struct CutInput {
    std::size_t node;
    Cut cut;
  };

  bool is_result(const TensorImpl& impl) const { return impl.tape == id_ && impl.slot >= freed_slots_; }
  Cut cut_of(const Tensor& tensor) const;
  void warn_of_cuts(const Tensor& output) const;
  static void warn_of(Cut cut, std::string_view user);

  void stamp(const Tensor& result, int64_t slot) const;
  Edge edge_to(const Tensor& tensor) const;
  void add_slot(const Tensor& result, const TensorImpl* given);
  Position position_of(std::size_t node) const;
  std::vector<Tensor> call_recorded(std::size_t index, BackwardContext context);
  void run_as(CheckpointRun& run, const std::function<void()>& function);
  void recompute(std::size_t node, bool is_retained);
  void refill(CheckpointRun& run, std::string_view name, std::span<Tensor> results, std::span<const Tensor> inputs,
              FullBackward backward);
  void clear();

  std::uint64_t id_;
  std::uint64_t pass_;       // changes with each backward; no two tapes have the same
  int64_t freed_slots_ = 0;  // those of earlier passes, which a result's slot number counts too
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<Slot> slots_;
  std::vector<CutInput> cuts_;  // in the order of their nodes
  std::vector<Checkpoint> checkpoints_;
  std::unordered_multimap<const Storage*, Rounded> rounded_;
  CheckpointRun* checkpoint_run_ = nullptr;  // while a checkpointed function runs
  bool in_backward_ = false;
  std::optional<std::size_t> recorded_node_;  // the one whose backward function is being recorded
  std::optional<std::unordered_set<const TensorImpl*>> only_leaves_;
};

/// A result may be one of the inputs, or a handle that the caller keeps, and those must stay as they are.
inline void detach_if_shared(Tensor& result) {
  if (!result.is_sole_owner() || result.impl().is_leaf || result.impl().tape != 0) result = result.detach();
}

/// The tape that records this thread's operations now, or null.
inline TapeImpl* recording_tape() { return scope_state().recording_tape; }

/// Whether an operation on these tensors has to call `record`.
template <class... Tensors>
bool is_recorded(const Tensors&... inputs) {
  const TapeImpl* tape = recording_tape();
  return tape != nullptr && (tape->follows(inputs) || ...);
}

/// record() for one result whose backward asks which gradients are needed.
[[nodiscard]] Tensor record_one(std::string_view name, Tensor result, std::initializer_list<Tensor> inputs,
                                FullBackward backward, const ops::RecordOptions& options = {});

/// Records a twice differentiable operation on one tensor. `gradient` maps dy to dx by differentiable operations.
template <class Gradient>
[[nodiscard]] Tensor record_unary(std::string_view name, Tensor result, const Tensor& x, Gradient gradient) {
  if (!is_recorded(x)) return result;
  auto backward = [gradient = std::move(gradient)](const BackwardContext& context) {
    return std::vector{gradient(context.grads[0])};
  };
  return record_one(name, std::move(result), {x}, std::move(backward), kTwiceDifferentiable);
}

/// A forward pass that is made of differentiable operations. It maps a node's inputs to its results.
using Composed = std::function<std::vector<Tensor>(const std::vector<Tensor>& inputs)>;

/// The backward function of a fused operation in a recorded pass: it runs `forward` and differentiates that. `inputs`
/// have the shapes and values of all the node's inputs, in their order, and may be copies. No Autocast applies.
[[nodiscard]] std::vector<Tensor> differentiate(const BackwardContext& context, std::vector<Tensor> inputs,
                                                const Composed& forward);

/// Whether a backward function may write over this tensor, because nothing can read it afterwards. Ask before `get`.
inline bool may_overwrite(const BackwardContext& context, const Saved& saved) {
  return !context.is_retained && TapeImpl::is_sole_owner(saved);
}

}  // namespace norma::detail
