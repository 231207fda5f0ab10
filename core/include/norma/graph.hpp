#pragma once

#include <functional>
#include <memory>
#include <norma/export.hpp>

namespace norma {

namespace detail {
class GraphImpl;
}  // namespace detail

/// Each call does the body's tensor work once. On a GPU, later calls replay a CUDA graph and skip the
/// body's host code, so inputs go in through copy_from on tensors that stay the same. A new shape needs
/// a new Graph. A replay after Module::to throws. On the CPU, each call runs the body.
/// A Tape outside the body does not record it. docs/guide/training.md has the rules.
class NORMA_API Graph {
 public:
  explicit Graph(std::function<void()> body);
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  void operator()();

 private:
  std::unique_ptr<detail::GraphImpl> impl_;
};

}  // namespace norma
