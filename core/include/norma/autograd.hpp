// The tape that records operations and computes gradients, and the means to add an operation of your own.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace norma {

namespace detail {
class BackwardPass;
class TapeImpl;

/// Where the gradient of one input of a recorded operation goes.
struct Edge {
  Tensor leaf;             // to this tensor's grad(),
  std::int64_t slot = -1;  // or to an earlier result on the tape, or nowhere
  bool needed() const { return slot >= 0 || leaf.defined(); }
};
}  // namespace detail

/// Receives a leaf once a backward pass has no more to add to its gradient. The leaf's `grad()` is undefined if it had
/// none and no gradient reached it.
using GradHook = std::function<void(const Tensor& leaf)>;

/// The options of `Tape::backward_with` and `Tape::gradients`.
struct BackwardOptions {
  /// Keeps the tape's nodes and saved tensors, for another backward pass.
  bool retain = false;
  /// Records the backward pass on this tape, so that the gradients have gradients of their own. It implies `retain`.
  bool record = false;
  /// Multiplies the gradients by this on their way back and divides the results by it, so that small ones do not become
  /// 0 in f16. A pass through work that ran under an f16 `Autocast` throws Error without it.
  std::optional<double> loss_scale = {};
  /// Is called once for each leaf that a recorded operation used, as soon as that leaf's gradient is complete.
  /// `gradients` changes no `grad()`, and throws Error if it gets a hook.
  GradHook hook = {};
};

/// Records this thread's operations while it lives. With no tape alive, nothing is recorded or kept. Tapes nest, and
/// the innermost one records. What was computed before a tape began is a constant to it, except a view of a leaf.
/// The tapes of several threads may share leaves, and a tape may end on another thread than its own.
class NORMA_API Tape {
 public:
  /// Starts to record the operations that depend on a leaf, which is a tensor marked by `set_requires_grad`.
  [[nodiscard]] Tape();
  /// Starts a tape that treats every leaf other than `leaves` as a constant.
  [[nodiscard]] explicit Tape(const std::vector<Tensor>& leaves);
  ~Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  /// Adds the gradient of `loss` to the `grad()` of every leaf that it depends on. It frees saved tensors as it passes
  /// them and leaves the tape empty, so add several losses and call it once. Throws Error unless `loss` has one element
  /// and is a leaf or a result of this tape. It also throws, before it changes any `grad()`, if a gradient would be
  /// lost: if the loss depends on a result from before the last `backward`, on one that was changed in place, on a
  /// `copy_from` of one, on a view of a leaf that this tape has not recorded, or on work of another thread or a nested
  /// tape.
  void backward(const Tensor& loss);
  /// Runs the backward pass from an `output` of any shape. Its gradient, `output_grad`, has the same shape and device
  /// and is left as it was.
  void backward(const Tensor& output, const Tensor& output_grad);
  /// Runs `backward(loss)` with these options.
  void backward_with(const Tensor& loss, const BackwardOptions& options);
  /// Returns the gradient of `loss` for each of `inputs`, and changes no `grad()`. It computes only what those need.
  /// Each input is a leaf or a result of this tape, and one that the loss does not depend on gets zeros. Like
  /// `backward`, it leaves the tape empty unless the options retain it.
  [[nodiscard]] std::vector<Tensor> gradients(const Tensor& loss, const std::vector<Tensor>& inputs,
                                              const BackwardOptions& options = {});

 private:
  std::unique_ptr<detail::TapeImpl> impl_;
};

/// Pauses this thread's recording while it lives. A Tape that is made in the meantime does record.
class NORMA_API NoGrad {
 public:
  /// Starts the pause.
  [[nodiscard]] NoGrad();
  ~NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
};

/// A tensor that `save` has kept for a backward pass.
class NORMA_API Saved {
 public:
  /// Returns the tensor. Throws Error if its buffer has been changed in place since `save`. In the recorded backward
  /// of a twice differentiable operation, an input or a result comes back tied to the tape. Else it is a constant.
  [[nodiscard]] Tensor get() const;

 private:
  friend Saved save(const Tensor& tensor);
  friend class detail::TapeImpl;
  Tensor tensor_;  // detached
  Tensor origin_;  // the handle that was saved
  std::uint64_t version_ = 0;
};

/// Keeps `tensor`, which may be undefined, for a backward pass. It shares the buffer and copies nothing.
[[nodiscard]] NORMA_API Saved save(const Tensor& tensor);

/// Maps the gradient of a result to one gradient for each input. An undefined tensor stands for no gradient.
using Backward = std::function<std::vector<Tensor>(const Tensor& result_grad)>;

/// What you promise of an operation that you record.
struct RecordOptions {
  /// Its backward function is made of differentiable operations on the result's gradient, and on inputs and results
  /// that `save` has kept. Without this promise, a second derivative through the operation throws Error.
  bool twice_differentiable = false;
};

/// Makes your own operation differentiable, and returns a handle to `result` that is tied to the recording tape, if
/// there is one. Each gradient that `backward` returns must have its input's shape and device, and is converted to its
/// input's dtype. `name` appears in error messages and profiles.
[[nodiscard]] NORMA_API Tensor record(std::string_view name, Tensor result, const std::vector<Tensor>& inputs,
                                      Backward backward, const RecordOptions& options = {});

/// The argument of the backward function in the full form of `record`.
struct NORMA_API BackwardContext {
  /// One gradient for each result. It is undefined where the loss does not use that result.
  std::span<const Tensor> grads;
  /// The tape's own record of the inputs, which `needs` reads.
  std::span<const detail::Edge> edges = {};
  /// Whether the tape records this backward pass, so that the gradients must be made of differentiable operations.
  /// Only an operation that is declared twice differentiable sees it set.
  bool is_recorded = false;
  /// Whether the function may be called again, so that it must leave what it has saved as it is.
  bool is_retained = false;
  /// The pass that makes this call, for Norma's own operations.
  detail::BackwardPass* pass = nullptr;
  /// Whether the input at this position needs a gradient. Throws Error if there is no such input.
  bool needs(int input) const;
};

/// The full form of `record`, for an operation that has several results or computes only the gradients that are needed.
/// `backward` still returns one tensor for each input.
[[nodiscard]] NORMA_API std::vector<Tensor> record(std::string_view name, std::vector<Tensor> results,
                                                   const std::vector<Tensor>& inputs,
                                                   std::function<std::vector<Tensor>(const BackwardContext&)> backward,
                                                   const RecordOptions& options = {});

}  // namespace norma
