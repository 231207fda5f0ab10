#pragma once

#include <norma/autograd.hpp>
#include <optional>
#include <string>
#include <unordered_set>

#include "core/autograd/scopes.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

using FullBackward = std::function<std::vector<Tensor>(const BackwardContext&)>;

/// Nodes in the order of their recording, which backward walks in reverse. Nodes do not own one another, so a
/// long tape needs no recursion, to walk or to destroy.
class TapeImpl {
 public:
  TapeImpl();
  void restrict_to(const std::vector<Tensor>& leaves);

  bool needs_grad(const Tensor& tensor) const;
  /// Whether the tensor needs a gradient, or is a constant only because its path to a leaf has been cut.
  bool follows(const Tensor& tensor) const { return needs_grad(tensor) || cut_of(tensor) != Cut::none; }
  /// The number of the pass that is being recorded, if a copy of `source` would cut a path of that pass, and else 0.
  std::uint64_t pass_of(const Tensor& source) const;
  /// Ties `results` to a new node, unless no input needs a gradient.
  void add(std::string_view name, std::span<Tensor> results, std::span<const Tensor> inputs, FullBackward backward);
  void backward(const Tensor& output, const Tensor& output_grad, const GradHook& hook = {});

 private:
  struct Node {
    std::string name;
    std::size_t first_edge, first_slot;  // each run ends where the next node's begins
    FullBackward backward;
  };
  struct Slot {
    Shape shape;
    TensorOptions options;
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
  std::vector<bool> first_uses_of_leaves() const;
  void run_last_node();
  void send(std::string_view name, std::size_t input, const Edge& edge, Tensor grad);
  void clear();

  std::uint64_t id_;
  std::uint64_t pass_;       // changes with each backward; no two tapes have the same
  int64_t freed_slots_ = 0;  // those of earlier passes, which a result's slot number counts too
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<Slot> slots_;
  std::vector<CutInput> cuts_;  // in the order of their nodes
  std::vector<Tensor> grads_;   // one per slot, during backward
  std::optional<std::unordered_set<const TensorImpl*>> only_leaves_;
};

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
                                FullBackward backward);

}  // namespace norma::detail
