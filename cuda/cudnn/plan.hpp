// cuDNN runs graphs of operations. Building a graph's plan takes up to a second, so each is built once and kept.
#pragma once

#include <cudnn_frontend.h>

#include <functional>
#include <span>
#include <vector>

#include "core/backend/attention.hpp"
#include "cuda/runtime/context.hpp"

namespace norma::gpu::cudnn {

namespace fe = cudnn_frontend;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

/// A tensor of a graph, which may be absent. A job numbers its operands by their places in a list.
using GraphOperand = Heads;

/// What a job builds its graph with.
struct GraphBuilder {
  fe::graph::Graph& graph;
  std::span<const GraphOperand> operands;

  GraphTensor input(int operand) const;
  void output(int operand, const GraphTensor& result) const;
};

struct GraphJob {
  std::vector<GraphOperand> operands;
  /// All that `describe` depends on, other than the operands' dtypes, sizes and strides.
  std::vector<int64_t> settings;
  std::function<void(const GraphBuilder&)> describe;
  /// The kinds of engine that may not run it, beside those that are not deterministic.
  std::vector<fe::NumericalNote_t> refused = {};
};

/// Queues the job and notes the path, unless cuDNN has no engine for it.
bool run_graph(Queue& queue, const GraphJob& job);

}  // namespace norma::gpu::cudnn
