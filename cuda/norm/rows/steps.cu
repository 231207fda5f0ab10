// A norm with its steps as a job of the row kernels. A scale and a shift are parameters that change from run to run.
#include <optional>
#include <utility>

#include "core/backend/steps.hpp"
#include "cuda/norm/rows/run.cuh"
#include "cuda/runtime/jobs.hpp"

namespace norma::gpu {
namespace {

using Role = RowSteps::Role;

/// The job's tensors in the kernels' terms.
class StepTensors {
 public:
  explicit StepTensors(const RowSteps& job) : job_(job) {}

  RowTensor operator()(Role role) {
    const Operand& operand = job_.tensors[role];
    RowTensor tensor{operand.array.data};
    if (!job_.has(role)) return tensor;
    int axes = 0;
    int64_t rows = 1, next = 0;  // within the axes so far, and the stride of one that would go on as they do
    for (int axis = 1; axis < job_.rank; rows *= job_.sizes[axis++]) {
      const int64_t stride = operand.strides[axis];
      if (axis == 1 || stride != next) {
        if (axes == RowTensor::kAxes) return refuse();
        if (axes > 0) tensor.rows_within[axes - 1] = FastDivisor(rows);
        tensor.jumps[axes++] = stride - next;
      }
      next = stride * job_.sizes[axis];
    }
    const bool is_table = role == Role::cos || role == Role::sin;
    tensor.strided = is_table || (rows > 1 && (axes > 1 || tensor.jumps[0] != job_.width()));
    if (tensor.strided && (operand.strides[0] != 1 || rows > std::numeric_limits<int>::max())) return refuse();
    return tensor;
  }

  bool all_fit() const { return all_fit_; }

 private:
  RowTensor refuse() {
    all_fit_ = false;
    return {};
  }

  const RowSteps& job_;
  bool all_fit_ = true;
};

/// Nothing, unless the kernels know the job's combination of steps and dtypes.
std::optional<Step> step_of(const RowSteps& job, const Norm& norm) {
  Step step = Step::none;
  for (const auto& [has, one] :
       {std::pair(job.activation == Activation::silu, Step::silu),
        std::pair(job.has(Role::gate), job.gate_first ? Step::gate_first : Step::gate),
        std::pair(job.has(Role::cos), Step::rotary), std::pair(job.has(Role::branch_scale), Step::scaled_add)}) {
    if (has && std::exchange(step, one) != Step::none) return {};
  }
  if (job.activation == Activation::relu || (job.has(Role::shift) && !job.centred)) return {};
  const bool adds = job.has(Role::residual) || job.has(Role::dsum);
  if (adds && step != Step::none && step != Step::scaled_add) return {};
  for (const Role role : {Role::x, Role::gate}) {
    if (job.has(role) && job.tensors[role].array.dtype != norm.x_dtype) return {};
  }
  if (norm.y_dtype != norm.x_dtype && (step != Step::none || norm.x_dtype != DType::f32 || size_of(norm.y_dtype) > 2))
    return {};
  return step;
}

bool has_runs(const RowSteps& job) {
  return job.has(Role::scale) || job.has(Role::shift) || job.has(Role::branch_scale);
}

Norm plain_norm_of(const RowSteps& job) {
  Norm norm = job;
  norm.x_dtype = job.tensors[Role::sum].array.dtype;
  norm.y_dtype = job.tensors[job.has(Role::y) ? Role::y : Role::dy].array.dtype;
  norm.silu = job.activation == Activation::silu;
  if (has_runs(job)) {
    norm.weight = job.tensors[Role::scale].array;
    norm.bias = job.tensors[Role::shift].array;
    norm.weight_offset = job.scale_offset;
  }
  return norm;
}

Pass pass_of(const RowSteps& job, const Norm& norm, Step step, bool backward) {
  const bool has_second = job.has(Role::gate) || job.has(backward ? Role::dsum : Role::residual);
  return {.backward = backward,
          .has_parameters = norm.weight || norm.bias,
          .input_count = backward && step == Step::scaled_add ? kMaxInputs : (backward ? 2 : 1) + (has_second ? 1 : 0),
          .step = step,
          .run_length = has_runs(job) ? job.run : 0};
}

template <class Job>
bool run_with(Queue& queue, const RowSteps& steps, const Job& job, RowExtras extras, StepTensors& tensors) {
  extras.tensors.cos = tensors(Role::cos);
  extras.tensors.sin = tensors(Role::sin);
  extras.tensors.branch_scale = steps.tensors[Role::branch_scale].array;
  if (tensors.all_fit()) run_rows(queue, job, extras);
  return tensors.all_fit();
}

bool forward(Queue& queue, const RowSteps& steps, const Norm& norm, Step step) {
  StepTensors tensors(steps);
  const bool adds = steps.has(Role::residual);
  const RowTensor x = tensors(adds ? Role::x : Role::sum), residual = tensors(Role::residual), y = tensors(Role::y);
  const RowTensor sum = adds ? tensors(Role::sum) : RowTensor();
  return run_with(queue, steps, NormForward{norm, x.data, y.data, steps.stats, residual.data, sum.data},
                  {pass_of(steps, norm, step, false), {{x, adds ? residual : tensors(Role::gate)}, {y, sum}}}, tensors);
}

bool backward(Queue& queue, const RowSteps& steps, const Norm& norm, Step step) {
  StepTensors tensors(steps);
  const bool scales = step == Step::scaled_add;
  const RowTensor x = tensors(Role::sum), dy = tensors(Role::dy), dsum = tensors(Role::dsum);
  const RowTensor dx = tensors(scales || steps.has(Role::dresidual) ? Role::dresidual : Role::dx);
  const NormBackward job{norm,
                         x.data,
                         false,
                         dy.data,
                         steps.stats,
                         dsum.data,
                         dx.data,
                         has_runs(steps) ? steps.dscale : steps.dweight,
                         has_runs(steps) ? steps.dshift : steps.dbias};
  return run_with(queue, steps, job,
                  {pass_of(steps, norm, step, true),
                   {{x, dy, steps.has(Role::gate) ? tensors(Role::gate) : dsum,
                     steps.dbranch_scale ? tensors(Role::x) : RowTensor()},
                    {dx, tensors(scales ? Role::dx : Role::dgate)}},
                   steps.dbranch_scale},
                  tensors);
}

}  // namespace

bool row_steps(Queue& queue, const RowSteps& job) {
  const Norm norm = plain_norm_of(job);
  const std::optional<Step> step = step_of(job, norm);
  const auto fuses = [&](bool is_backward) {
    return can_fuse_step({norm, pass_of(job, norm, *step, is_backward), queue.properties(), tuning()});
  };
  // On users' buffers, a backward pass also comes after a forward pass that was refused.
  if (!step || !fuses(true)) return false;
  return job.has(Role::dy) ? backward(queue, job, norm, *step) : fuses(false) && forward(queue, job, norm, *step);
}

}  // namespace norma::gpu
