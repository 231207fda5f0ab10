#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <span>
#include <string_view>
#include <vector>

namespace norma {

namespace detail {
class TapeImpl;

/// Where the gradient of one input of a recorded operation goes.
struct Edge {
  Tensor leaf;             // to this tensor's grad(),
  std::int64_t slot = -1;  // or to an earlier result on the tape, or nowhere
  bool needed() const { return slot >= 0 || leaf.defined(); }
};
}  // namespace detail

/// Is told of a leaf to which a backward pass will add no more. Its grad() is undefined if no gradient reached it.
using GradHook = std::function<void(const Tensor& leaf)>;

/// Records this thread's operations while it lives. With no tape alive, nothing is recorded or kept.
/// Tapes nest, and the innermost records. A result of another or a finished tape is a constant.
class NORMA_API Tape {
 public:
  [[nodiscard]] Tape();
  /// A tape that treats every other leaf as a constant.
  [[nodiscard]] explicit Tape(const std::vector<Tensor>& leaves);
  ~Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  /// Adds to grad() of every leaf that requires it, and empties the tape as it goes. Records nothing.
  void backward(const Tensor& loss);
  void backward(const Tensor& output, const Tensor& output_grad);  // output_grad is left as it was
  /// backward(loss), which calls `hook` once for each leaf that a recorded operation used, as early as it can.
  void backward_with_hook(const Tensor& loss, const GradHook& hook);

 private:
  std::unique_ptr<detail::TapeImpl> impl_;
};

/// Pauses recording while it lives.
class NORMA_API NoGrad {
 public:
  [[nodiscard]] NoGrad();
  ~NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
};

/// A tensor kept for a backward pass. get() throws if the tensor has been changed in place since.
class NORMA_API Saved {
 public:
  [[nodiscard]] Tensor get() const;

 private:
  friend Saved save(const Tensor& tensor);
  Tensor tensor_;
  std::uint64_t version_ = 0;
};
[[nodiscard]] NORMA_API Saved save(const Tensor& tensor);

/// Maps the result's gradient to one gradient per input; an undefined tensor means none.
using Backward = std::function<std::vector<Tensor>(const Tensor& result_grad)>;

/// Makes a user's own operation differentiable. Returns a new handle to `result`, tied to the tape.
/// Each gradient has its input's shape and device; it is converted to its input's dtype.
[[nodiscard]] NORMA_API Tensor record(std::string_view name, Tensor result, const std::vector<Tensor>& inputs,
                                      Backward backward);

struct NORMA_API BackwardContext {
  std::span<const Tensor> grads;  // one per result; undefined where the loss does not use it
  std::span<const detail::Edge> edges = {};
  bool needs(int input) const;
};

/// The full form: several results, and only the gradients that are needed.
[[nodiscard]] NORMA_API std::vector<Tensor> record(std::string_view name, std::vector<Tensor> results,
                                                   const std::vector<Tensor>& inputs,
                                                   std::function<std::vector<Tensor>(const BackwardContext&)> backward);

}  // namespace norma
