#pragma once

#include <unordered_map>

#include "core/autograd/tape.hpp"

namespace norma::detail {

bool can_overwrite(const Tensor& tensor, Layout layout);
/// Users change gradients in place, so one that they get is dense and shares its buffer with nothing.
void make_unshared(Tensor& grad, Layout layout);

/// A 16-bit tensor in f32: `master` wherever the tensor is still the rounded master, and else the tensor's own values.
[[nodiscard]] Tensor unrounded_values(const Tensor& rounded, const Tensor& master);
/// A sum of 16-bit gradients in f32, to go on adding to, and the way back. Between the two, it loses no digits.
[[nodiscard]] NORMA_INTERNAL_API Tensor widened_sum(const Tensor& grad);
void round_sum(Tensor& grad, DType dtype);

/// One walk over a tape, from its last node back to `start`.
class BackwardPass {
 public:
  BackwardPass(TapeImpl& tape, const BackwardOptions& options, TapeImpl::Position start = {0, 0, 0});

  /// Makes the pass collect the gradients of these tensors, leave every `grad()` alone, and skip all other work.
  void select(std::span<const Tensor> inputs);
  void seed(const Tensor& output, const Tensor& output_grad);
  void run(const GradHook& hook = {});
  /// Hands over the gradient of each selected tensor. It is undefined where none arrived.
  std::vector<Tensor> take_selected();

  /// If the edge leads to a slice, this may give the slice's place in the gradient of the whole tensor. The backward
  /// function then writes its gradient there, and does not return it. Otherwise the result is undefined.
  Tensor claim_place(const Edge& edge, Suits suits);
  /// The gradient that has reached the edge's end so far, if that is dense and of this dtype. The backward function
  /// then returns its own plus this one. Otherwise the result is undefined.
  Tensor claim_gradient(const Edge& edge, DType dtype, Layout layout = Layout::row_major);
  /// The same, if the backward function may also add to it in place.
  Tensor claim_total(const Edge& edge, DType dtype, Layout layout = Layout::row_major);
  /// Whether a 16-bit gradient goes along this edge as it is, though its tensor is f32.
  bool takes_narrow(const Edge& edge) const;
  /// Whether the next node passes the edge's gradient on to a tensor of this dtype, as the sum with a branch does.
  bool goes_on_as(const Edge& edge, DType dtype) const;
  /// Leaves an activation's slope to the node that runs next, which has made the edge's tensor. The backward function
  /// then returns its dy as it is. False if that tensor has another gradient too, or if the caller wants its own.
  bool hand_on(const Edge& edge, backend::MapOp slope);
  std::optional<backend::MapOp> take_slope() { return std::exchange(handed_slope_, {}); }

 private:
  bool leads_to_selected(const Edge& edge) const;
  std::vector<bool> first_uses_of_leaves() const;
  void run_node(std::size_t index);
  std::vector<Tensor> call(std::size_t index, BackwardContext context);
  void send(std::string_view name, std::size_t input, const Edge& edge, Tensor grad);
  void send_slice(int64_t slot, const Slice& slice, const Tensor& part);
  /// The gradient of a slot so far, or undefined.
  Tensor& grad_of(int64_t slot);
  void complete(std::size_t slot);
  void add_to_leaf(const Tensor& leaf, Tensor grad);
  void accumulate(Tensor& total, Tensor grad);
  void count_addition(Tensor& total, DType added);
  /// The edges of the node that has made a slot.
  std::span<const Edge> edges_behind(int64_t slot) const;
  Tensor unscaled(Tensor grad) const;

  TapeImpl& tape_;
  BackwardOptions options_;
  TapeImpl::Position start_, end_;
  // Both begin at `start_`, and end with the node whose turn it is.
  std::span<const Edge> edges_;
  std::vector<Tensor> grads_;                             // one for each slot
  std::unordered_map<int64_t, PartialGradient> partial_;  // in its place, for a slot that only slices have reached
  std::unordered_map<int64_t, SliceGradients> unjoined_;  // in a recorded pass, what slices have sent to a slot
  std::unordered_map<const Tensor*, int> additions_;      // to each 16-bit sum
  std::optional<backend::MapOp> handed_slope_;

  std::vector<Edge> own_edges_;  // what `edges_` shows, if the pass drops some edges or the tape grows during it
  struct Selection {
    std::vector<Edge> inputs;
    std::vector<bool> leads_there;  // for each slot
    std::unordered_map<const TensorImpl*, Tensor> leaf_grads;
    std::unordered_map<int64_t, Tensor> slot_grads;
  };
  std::optional<Selection> selection_;
};

}  // namespace norma::detail
