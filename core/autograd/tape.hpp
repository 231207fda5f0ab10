#pragma once

#include <map>
#include <norma/autograd.hpp>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/autograd/scopes.hpp"
#include "core/autograd/slices.hpp"
#include "core/tensor/fingerprint.hpp"

namespace norma::detail {

using FullBackward = std::function<std::vector<Tensor>(const BackwardContext&)>;

/// The last argument of `record` and `record_one`, for an operation that has a second derivative.
inline constexpr RecordOptions kTwiceDifferentiable = {.twice_differentiable = true};

/// Nodes in the order of their recording, which backward walks in reverse. Nodes do not own one another, so a
/// long tape needs no recursion, to walk or to destroy.
class TapeImpl {
 public:
  /// A place on the tape, as the numbers of nodes, edges and slots before it.
  struct Position {
    std::size_t node, edge, slot;
  };

  TapeImpl();
  ~TapeImpl();
  TapeImpl(const TapeImpl&) = delete;
  TapeImpl& operator=(const TapeImpl&) = delete;
  /// How many tapes are alive, on all threads.
  static int count();
  void restrict_to(const std::vector<Tensor>& leaves);

  bool needs_grad(const Tensor& tensor) const;
  /// Whether the tensor needs a gradient, or is a constant only because its path to a leaf has been cut.
  bool follows(const Tensor& tensor) const { return needs_grad(tensor) || cut_of(tensor) != Cut::none; }
  /// The number of the pass that is being recorded, if a copy of `source` would cut a path of that pass, and else 0.
  std::uint64_t pass_of(const Tensor& source) const;
  /// Where the next node goes.
  Position end() const { return replay_ ? replay_->next : position_of(nodes_.size()); }

  /// Ties `results` to a new node, unless no input needs a gradient. A handle that others hold is replaced first.
  void add(std::string_view name, std::span<Tensor> results, std::span<const Tensor> inputs, FullBackward backward,
           const RecordOptions& options);
  /// Notes in a result that gets no node whether it comes from a leaf, so that a tape that meets it can tell.
  static void note_sources(const Tensor& result, std::span<const Tensor> inputs);
  /// What to take slices of. For a leaf, that is a result that all its slices share, and in which their gradients meet.
  Tensor sliceable(const Tensor& tensor);
  /// Says that `result` is this slice of its node's only input, so that a pass can put its gradient in its place.
  void note_slice(const Tensor& result, const Slice& slice);
  /// Says that the node of this f32 result takes its gradient in 16 bits too.
  void note_takes_narrow(const Tensor& result);
  /// The backward function of the last node, if this is its only result. Otherwise null.
  const FullBackward* last_backward_of(const Tensor& result) const;
  /// Adds to the gradients of the leaves, or returns those of `inputs` if that is not null.
  std::vector<Tensor> backward(const Tensor& output, const Tensor& output_grad, const BackwardOptions& options,
                               const std::vector<Tensor>* inputs = nullptr);

  /// The leaves that the gradient of `output` would reach, except the `known` ones. Each comes once.
  std::vector<Tensor> other_leaves_of(const Tensor& output, const std::vector<Tensor>& known) const;

  /// What `saved.get()` returns while this is the innermost tape.
  Tensor tied(const Saved& saved) const;
  static bool is_sole_owner(const Saved& saved);
  /// Stands in for one input of the node whose backward is being recorded: it has `values`, and that input's gradient.
  Tensor stand_in(std::size_t input, const Tensor& values);

  /// The copies in a product's dtype that this pass has made of recorded tensors. The nodes keep them alive, so a
  /// weight that is used many times is rounded once. A key has the buffer and the fingerprint of the original, and the
  /// dtype.
  struct Rounded {
    std::weak_ptr<Storage> original, copy;  // the first keeps its address from being reused
    View view;                              // of the copy, without its buffer
  };
  auto& rounded() { return rounded_; }

  bool can_checkpoint() const { return !activity_.in_backward; }
  void checkpoint(const std::function<void()>& first, std::function<void()> again);

 private:
  friend class BackwardPass;

  /// A run of nodes that have no backward functions until `again` has repeated their operations.
  struct Checkpoint {
    Position start, end;
    std::function<void()> again;
    Tensor last_result;  // a copy, if fingerprints cannot tell whether the second run gives the same
  };
  struct Node {
    std::string name;
    std::size_t first_edge, first_slot;  // each run ends where the next node's begins
    FullBackward backward;
    bool is_twice_differentiable;
    std::shared_ptr<const Checkpoint> checkpoint = {};  // in the place of `backward`

    /// Lets go of what the node has saved, for good or until `source` runs again.
    void forget(std::shared_ptr<const Checkpoint> source = {}) {
      backward = nullptr;
      checkpoint = std::move(source);
    }
  };
  struct Slot {
    Shape shape;
    TensorOptions options;
    Layout layout;
    const TensorImpl* given;    // the handle that `record` got, which is only compared
    std::uint64_t fingerprint;  // in a checkpoint, of the result and the node's inputs
    std::optional<Slice> slice = {};
    bool takes_narrow = false;
  };

  /// What the tape is in the middle of.
  struct Activity {
    bool in_backward = false, in_checkpoint = false;
    std::optional<std::size_t> recorded_node = {};  // the one whose backward function is being recorded
    Tensor last_result = {};                        // of a checkpoint whose fingerprints are unsure
  };
  /// A checkpoint's second run appends nothing. It has to match what is there, from `next` up to `end`.
  struct Replay {
    Position next, end;
  };

  /// Why the gradient that reaches a tensor would not go on as its values came. A constant that is computed from such a
  /// tensor has the reason in place of a slot.
  enum class Cut : std::int8_t { underflow = -7, elsewhere, early_view, overwritten, copied, freed, none };
  static_assert(static_cast<int>(Cut::none) == -1);
  struct CutInput {
    std::size_t node;
    Cut cut;
  };

  bool is_result(const TensorImpl& impl) const { return impl.tape == id_ && impl.slot >= freed_slots_; }
  /// For each node, whether the gradient of `output` would reach it.
  std::vector<bool> reached_nodes(const Tensor& output) const;
  Cut cut_of(const Tensor& tensor) const;
  void refuse_cuts(const Tensor& output, bool has_loss_scale) const;
  static void refuse(Cut cut, std::string_view user);
  static std::uint64_t present_epoch();

  void stamp(const Tensor& result, int64_t slot) const;
  Edge edge_to(const Tensor& tensor) const;
  void add_node(std::string_view name, FullBackward backward, bool is_twice_differentiable);
  void add_edge(Edge edge);
  void add_slot(const Tensor& result, const TensorImpl* given = nullptr, std::uint64_t fingerprint = 0);
  Position position_of(std::size_t node) const;
  std::vector<Tensor> call_recorded(std::size_t index, BackwardContext context);
  Tensor run_once(const std::function<void()>& function, bool is_second);
  void recompute(std::size_t node, bool is_retained);
  void repeat_node(std::string_view name, FullBackward backward);
  void repeat_edge(const Edge& edge);
  void repeat_slot(const Slot& slot);
  void clear();

  std::uint64_t id_;
  std::uint64_t pass_;       // changes with each backward; no two tapes have the same
  int64_t freed_slots_ = 0;  // those of earlier passes, which a result's slot number counts too
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<Slot> slots_;
  std::vector<CutInput> cuts_;                               // in the order of their nodes
  std::unordered_map<const TensorImpl*, Tensor> sliceable_;  // by leaf
  std::map<std::tuple<const Storage*, std::uint64_t, DType>, Rounded> rounded_;
  Activity activity_;
  std::optional<Replay> replay_;
  std::optional<std::unordered_set<const TensorImpl*>> only_leaves_;
};

/// A result may be one of the inputs, or a handle that the caller keeps, and those must stay as they are.
inline void detach_if_shared(Tensor& result) {
  if (!result.is_sole_owner() || result.impl().is_leaf || result.impl().tape != 0) result = result.detach();
}

/// The tape that records this thread's operations now, or null.
inline TapeImpl* recording_tape() { return scope_state().recording_tape; }

/// The leaf that the tensor is, or is a view of. It is undefined if there is none.
inline const Tensor& leaf_behind(const Tensor& tensor) {
  return tensor.impl().is_leaf ? tensor : tensor.impl().viewed_leaf;
}

inline void note_view(const Tensor& result, const Tensor& input) {
  TensorImpl& impl = result.impl();
  if (impl.storage != input.impl().storage || impl.is_leaf || scope_state().is_paused) return;
  impl.viewed_leaf = leaf_behind(input);
}

inline bool comes_from_leaf(const Tensor& tensor) {
  return tensor.defined() && (leaf_behind(tensor).defined() || tensor.impl().epoch != 0);
}

/// Whether an operation on these tensors has to call `record`: for its own tape, or so that another one, which may get
/// the result, can tell that it has missed the operation.
template <class... Tensors>
bool is_recorded(const Tensors&... inputs) {
  const ScopeState& scope = scope_state();
  const TapeImpl* tape = scope.recording_tape;
  if (tape != nullptr && (tape->follows(inputs) || ...)) return true;
  return !scope.is_paused && TapeImpl::count() > (tape != nullptr ? 1 : 0) && (comes_from_leaf(inputs) || ...);
}

/// record() with no vectors. It replaces each of `results` by what record() would return.
void record_all(std::string_view name, std::span<Tensor> results, std::span<const Tensor> inputs, FullBackward backward,
                const RecordOptions& options);
/// record() for one result whose backward asks which gradients are needed.
[[nodiscard]] Tensor record_one(std::string_view name, Tensor result, std::initializer_list<Tensor> inputs,
                                FullBackward backward, const RecordOptions& options = {});

/// Records a twice differentiable operation on one tensor. `gradient` maps dy to dx by differentiable operations.
template <class Gradient>
[[nodiscard]] Tensor record_unary(std::string_view name, Tensor result, const Tensor& x, Gradient gradient) {
  if (!is_recorded(x)) {
    note_view(result, x);
    return result;
  }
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

/// `get` for a backward function's last use of a tensor, whose memory may then serve the rest of that function.
inline Tensor take(const BackwardContext& context, Saved& saved) {
  return context.is_retained ? saved.get() : std::exchange(saved, {}).get();
}

/// Whether a backward function may write over this tensor, because nothing can read it afterwards. Ask before `get`.
inline bool may_overwrite(const BackwardContext& context, const Saved& saved) {
  return !context.is_retained && TapeImpl::is_sole_owner(saved);
}

}  // namespace norma::detail
