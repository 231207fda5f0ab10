// A training or inference step that is replayed as a CUDA graph.
#pragma once

#include <functional>
#include <memory>
#include <norma/export.hpp>

namespace norma {

namespace detail {
class GraphImpl;
}  // namespace detail

/// Each call does the tensor work of a body once. On a GPU, the first call runs the body, the second captures it as a
/// CUDA graph, and later calls replay that graph and skip the body's host code. Inputs therefore go in through
/// `copy_from` on tensors that stay the same, and a new shape needs a new Graph. After a change of the `Autocast`
/// around it, of `allow_tf32`, or of the training mode of a module that it uses, it starts again as at its first call.
/// On the CPU, each call runs the body. A Tape outside the body does not record it. docs/guide/training.md has the
/// rules.
class NORMA_API Graph {
 public:
  /// Keeps `body` without running it. Throws Error if it is empty.
  explicit Graph(std::function<void()> body);
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  /// Does the body's work. The capture throws Error if the body waits for the GPU, uses another device or replaces a
  /// tensor that it reads. A replay throws Error after `Module::to` has moved one of the body's tensors.
  void operator()();

 private:
  std::unique_ptr<detail::GraphImpl> impl_;
};

}  // namespace norma
