#include "cuda/cudnn/plan.hpp"

#include <cstdlib>
#include <map>

#include "core/base/trace.hpp"
#include "cuda/cudnn/cudnn.hpp"
#include "cuda/runtime/library.hpp"
#include "cuda/runtime/timeline.hpp"

/// The frontend looks cuDNN's functions up in this library.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace norma::gpu::cudnn {
namespace {

/// Past this many plans, all are dropped. A CUDA graph that has captured one keeps it alive.
constexpr std::size_t kMostPlans = 2048;

int load_cudnn() try {
  if (std::getenv("NORMA_NO_CUDNN") != nullptr) return 0;
  // The frontend and cuDNN open these by name, which finds them from now on, wherever the toolkit is.
  for (const char* name : {"cudart", "nvrtc", "cublasLt"}) {
    const Library needed("cuDNN", fmt::format("lib{}.so.{}", name, CUDART_VERSION / 1000), NORMA_TOOLKIT_LIBRARY_DIR);
  }
  const Library loaded("cuDNN", fmt::format("libcudnn.so.{}", CUDNN_MAJOR), NORMA_CUDNN_LIBRARY_DIR);
  fe::cudnn_dlhandle = loaded.handle();
  return static_cast<int>(fe::detail::get_backend_version());
} catch (const Error&) {
  return 0;
}

/// The device's handle, set to the queue's stream.
cudnnHandle_t handle_for(const Queue& queue) {
  static auto* const handles = new std::map<int, cudnnHandle_t>;
  cudnnHandle_t& handle = (*handles)[queue.context().device()];
  cudnnStatus_t status = handle == nullptr ? fe::detail::create_handle(&handle) : CUDNN_STATUS_SUCCESS;
  if (status == CUDNN_STATUS_SUCCESS) status = fe::detail::set_stream(handle, queue.stream());
  if (status != CUDNN_STATUS_SUCCESS)
    fail("cuDNN says: {}; set NORMA_NO_CUDNN=1 to do without it", fe::detail::get_error_string(status));
  return handle;
}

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

int version() {
  static const int loaded = load_cudnn();
  return loaded;
}

GraphTensor GraphBuilder::input(int operand) const {
  fe::graph::Tensor_attributes tensor;
  set_layout(tensor, operands[operand], operand);
  return graph.tensor(tensor);
}

void GraphBuilder::output(int operand, const GraphTensor& result) const {
  set_layout(result->set_output(true), operands[operand], operand);
}

bool run_graph(Queue& queue, const GraphJob& job) {
  static auto* const plans = new std::map<std::vector<int64_t>, std::unique_ptr<fe::graph::Graph>>;
  static std::mutex mutex;  // neither a handle nor a plan may be used by two threads at once
  const std::lock_guard lock(mutex);
  const RelaxedCapture relaxed;  // cuDNN may allocate, and load kernels
  cudnnHandle_t handle = handle_for(queue);
  const std::vector<int64_t> key = key_of(queue.context().device(), job);
  auto found = plans->find(key);
  if (found == plans->end()) {
    if (plans->size() == kMostPlans) plans->clear();
    found = plans->emplace(key, build_plan(handle, job)).first;
  }
  if (found->second == nullptr) return false;

  std::unordered_map<int64_t, void*> addresses;
  for (int number = 0; number < std::ssize(job.operands); ++number) {
    if (const Array values = job.operands[number].values) addresses[number + 1] = values.data;
  }
  const fe::graph::Graph& plan = *found->second;
  fe::error_t status = plan.execute(handle, addresses, queue.scratch<char>(plan.get_workspace_size()));
  if (status.is_bad()) fail("cuDNN says: {}; set NORMA_NO_CUDNN=1 to do without it", status.get_message());
  note_path("cuDNN");
  return true;
}

}  // namespace norma::gpu::cudnn
