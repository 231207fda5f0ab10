#include "cuda/cudnn/plan.hpp"

#include <map>

#include "core/base/path.hpp"
#include "cuda/cudnn/session.hpp"

namespace norma::gpu::cudnn {
namespace {

/// Past this many plans, all are dropped. A CUDA graph that has captured one keeps it alive.
constexpr std::size_t kMostPlans = 2048;

fe::DataType_t frontend_type(DType dtype) {
  constexpr std::array kTypes = {fe::DataType_t::DOUBLE, fe::DataType_t::FLOAT, fe::DataType_t::HALF,
                                 fe::DataType_t::BFLOAT16, fe::DataType_t::INT64};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

void set_layout(fe::graph::Tensor_attributes& tensor, const GraphOperand& operand, int number) {
  tensor.set_uid(number + 1)
      .set_data_type(frontend_type(operand.values.dtype))
      .set_dim({operand.sizes.begin(), operand.sizes.end()})
      .set_stride({operand.strides.begin(), operand.strides.end()});
}

std::vector<int64_t> key_of(int device, const GraphJob& job) {
  std::vector<int64_t> key = {device, std::ssize(job.operands), std::ssize(job.refused)};
  key.insert(key.end(), job.settings.begin(), job.settings.end());
  for (const GraphOperand& operand : job.operands) {
    key.push_back(operand.values ? static_cast<int64_t>(operand.values.dtype) : -1);
    key.insert(key.end(), operand.sizes.begin(), operand.sizes.end());
    key.insert(key.end(), operand.strides.begin(), operand.strides.end());
  }
  return key;
}

/// The heuristic's first choice that builds, and not the fastest of a trial, so that each run gives the same bits.
/// It is null if there is none. CUDNN_FRONTEND_LOG_INFO=1 and CUDNN_FRONTEND_LOG_FILE=stderr show why.
std::unique_ptr<fe::graph::Graph> build_plan(cudnnHandle_t handle, const GraphJob& job) {
  auto graph = std::make_unique<fe::graph::Graph>();
  graph->set_io_data_type(frontend_type(job.operands.front().values.dtype))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  job.describe({*graph, job.operands});
  if (graph->validate().is_bad() || graph->build_operation_graph(handle).is_bad() ||
      graph->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}).is_bad()) {
    return nullptr;
  }
  graph->deselect_numeric_notes(job.refused).deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
  if (graph->check_support().is_bad() || graph->build_plans().is_bad()) return nullptr;
  return graph;
}

}  // namespace

GraphTensor GraphBuilder::input(int operand) const {
  fe::graph::Tensor_attributes tensor;
  set_layout(tensor, operands_[operand], operand);
  return graph_.tensor(tensor);
}

void GraphBuilder::output(int operand, const GraphTensor& result) const {
  set_layout(result->set_output(true), operands_[operand], operand);
}

bool run_graph(Queue& queue, const GraphJob& job) {
  static auto* const plans = new std::map<std::vector<int64_t>, std::unique_ptr<fe::graph::Graph>>;
  const Session session(queue);
  const std::vector<int64_t> key = key_of(queue.context().device(), job);
  auto found = plans->find(key);
  if (found == plans->end()) {
    if (plans->size() == kMostPlans) plans->clear();
    found = plans->emplace(key, build_plan(session.handle(), job)).first;
  }
  if (found->second == nullptr) return false;

  std::unordered_map<int64_t, void*> addresses;
  for (int number = 0; number < std::ssize(job.operands); ++number) {
    if (const Array values = job.operands[number].values) addresses[number + 1] = values.data;
  }
  const fe::graph::Graph& plan = *found->second;
  fe::error_t status = plan.execute(session.handle(), addresses, queue.scratch<char>(plan.get_workspace_size()));
  if (status.is_bad()) fail("cuDNN says: {}; set NORMA_NO_CUDNN=1 to do without it", status.get_message());
  note_path("cuDNN");
  return true;
}

}  // namespace norma::gpu::cudnn
