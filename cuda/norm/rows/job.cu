// A job of rows in the kernels' terms. A scale and a shift are parameters that change from run to run.
#include <optional>
#include <utility>

#include "cuda/norm/rows/run.cuh"

namespace norma::gpu {
namespace {

using Role = JobRole;

/// Clears `fits` if the kernels cannot walk the tensor's rows.
RowTensor rows_of(const NormJob& job, int role, bool& fits) {
  if (!job.has(role)) return {};
  if (job.steps == nullptr) return {.data = job.tensors[role].data, .jumps = {job.width()}};
  const auto& sizes = job.steps->sizes;
  const auto& strides = job.steps->strides[role];
  RowTensor tensor{job.tensors[role].data};
  int axes = 0;
  int64_t rows = 1, next = 0;  // within the axes so far, and the stride of one that would go on as they do
  for (int axis = 1; axis < job.steps->rank; rows *= sizes[axis++]) {
    if (axis == 1 || strides[axis] != next) {
      if (axes == RowTensor::kAxes) return fits = false, tensor;
      if (axes > 0) tensor.rows_within[axes - 1] = FastDivisor(rows);
      tensor.jumps[axes++] = strides[axis] - next;
    }
    next = strides[axis] * sizes[axis];
  }
  const bool is_table = role == Role::cos || role == Role::sin;
  tensor.strided = is_table || (rows > 1 && (axes > 1 || tensor.jumps[0] != job.width()));
  if (tensor.strided && (strides[0] != 1 || rows > std::numeric_limits<int>::max())) fits = false;
  return tensor;
}

bool is_narrow(const NormJob& job, int role) {
  return job.has(role) && job.x_dtype == DType::f32 && size_of(job.tensors[role].dtype) == 2;
}
bool is_mixed(const NormJob& job) {
  return job.has(Role::rounded) || is_narrow(job, Role::x) || is_narrow(job, Role::dx);
}

/// Nothing, unless the kernels know the job's combination of steps and dtypes.
std::optional<Step> step_of(const NormJob& job) {
  const RowSteps steps = job.steps != nullptr ? *job.steps : RowSteps();
  Step step = Step::none;
  for (const auto& [has, one] :
       {std::pair(steps.activation == Activation::silu, Step::silu),
        std::pair(job.has(Role::gate), steps.gate_first ? Step::gate_first : Step::gate),
        std::pair(job.has(Role::cos), Step::rotary), std::pair(job.has(Role::branch_scale), Step::scaled_add),
        std::pair(is_mixed(job) && !job.has(Role::branch_scale), Step::add),
        std::pair(steps.rounded.has_value(), Step::round), std::pair(job.through_gelu, Step::gelu)}) {
    if (has && std::exchange(step, one) != Step::none) return {};
  }
  if (steps.activation == Activation::relu || (job.has(Role::shift) && !job.centred)) return {};
  const bool adds = job.has(Role::residual) || job.has(Role::dsum),
             has_branch = step == Step::add || step == Step::scaled_add;
  if (adds && step != Step::none && !has_branch) return {};
  const auto is = [&](int role, DType dtype) { return !job.has(role) || job.tensors[role].dtype == dtype; };
  const bool is_branch_narrow = step == Step::scaled_add || (step == Step::add && is_narrow(job, Role::x));
  if (!is(Role::x, is_branch_narrow ? job.y_dtype : job.x_dtype) || !is(Role::gate, job.x_dtype)) return {};
  if (!is(Role::rounded, job.y_dtype) || (has_branch && !job.has(Role::rounded) && !is(Role::dx, job.y_dtype)))
    return {};
  if (step == Step::round && size_of(job.x_dtype) > 2) return {};
  if (job.y_dtype == job.x_dtype) return is_mixed(job) ? std::nullopt : std::optional(step);
  if ((step != Step::none && !has_branch) || job.x_dtype != DType::f32 || size_of(job.y_dtype) > 2) return {};
  return step;
}

bool has_runs(const NormJob& job) {
  return job.has(Role::scale) || job.has(Role::shift) || job.has(Role::branch_scale);
}

/// The kernels work in the tensors' own dtypes, and take the factors of a run as its weight and its bias.
NormJob in_terms_of_kernels(NormJob job) {
  auto& tensors = job.tensors;
  if (job.steps != nullptr) job.x_dtype = tensors[Role::sum].dtype;
  job.y_dtype = tensors[job.is_backward() ? Role::dy : Role::y].dtype;
  if (!job.is_backward() && job.has(Role::rounded)) job.y_dtype = tensors[Role::rounded].dtype;
  // With no parameters, a row has come as one channel, but the branch's sums are for each column.
  if (job.is_backward() && job.channels == 1) std::swap(job.channels, job.positions);
  job.silu = job.steps != nullptr && job.steps->activation == Activation::silu;
  if (!has_runs(job)) return job;
  job.weight = tensors[Role::scale], job.bias = tensors[Role::shift], job.weight_offset = job.steps->scale_offset;
  tensors[Role::dweight] = std::exchange(tensors[Role::dscale], {});
  tensors[Role::dbias] = std::exchange(tensors[Role::dshift], {});
  return job;
}

Pass pass_of(const NormJob& job, Step step, bool backward) {
  const bool has_second = job.has(Role::gate) || job.has(backward ? Role::dsum : Role::residual);
  return {.backward = backward,
          .saves = job.from_output ? Saves::output : Saves::input,
          .has_parameters = job.weight || job.bias,
          .input_count = backward && step == Step::scaled_add ? kMaxInputs : (backward ? 2 : 1) + (has_second ? 1 : 0),
          .step = step == (backward ? Step::round : Step::add) ? Step::none : step,
          .run_length = has_runs(job) ? job.steps->run : 0,
          .is_mixed = is_mixed(job)};
}

bool run_forward(Queue& queue, const NormJob& job, Step step) {
  bool fits = true;
  const auto rows = [&](int role) { return rows_of(job, role, fits); };
  const bool adds = job.has(Role::residual);
  RowTensors tensors{{rows(adds ? Role::residual : Role::sum), rows(adds ? Role::x : Role::gate)},
                     {rows(Role::y), adds ? rows(Role::sum) : RowTensor()},
                     rows(Role::cos),
                     rows(Role::sin),
                     job.tensors[Role::branch_scale]};
  tensors.has_narrow_branch = is_narrow(job, Role::x);
  NormForward forward = job.forward();
  if (job.has(Role::rounded)) tensors.wide_y = std::exchange(forward.y, job.tensors[Role::rounded].data);
  if (fits) run_rows(queue, forward, pass_of(job, step, false), tensors);
  return fits;
}

bool run_backward(Queue& queue, const NormJob& job, Step step) {
  bool fits = true;
  const auto rows = [&](int role) { return rows_of(job, role, fits); };
  RowTensors tensors{{rows(Role::sum), rows(Role::dy), rows(job.has(Role::gate) ? Role::gate : Role::dsum),
                      job.has(Role::dbranch_scale) ? rows(Role::x) : RowTensor()},
                     {rows(job.input_grad()), rows(Role::dgate)},
                     rows(Role::cos),
                     rows(Role::sin),
                     job.tensors[Role::branch_scale],
                     job.tensors[Role::dbranch_scale],
                     job.tensors[Role::branch_sums]};
  if (job.has(Role::rounded)) {
    tensors.outputs[1] = {.data = job.tensors[Role::rounded].data};
  } else if (step == Step::add || step == Step::scaled_add) {
    tensors.outputs[0] = rows(Role::dresidual), tensors.outputs[1] = rows(Role::dx);
  }
  const Pass pass = pass_of(job, step, true);
  const void* dy = job.tensors[Role::dy].data;
  if (tensors.outputs[0].data == dy || tensors.outputs[1].data == dy)
    fits = fits && can_overwrite_dy({job, pass, queue.properties(), tuning()});
  if (fits) run_rows(queue, job.backward(), pass, tensors);
  return fits;
}

}  // namespace

bool run_rows(Queue& queue, const NormJob& given) {
  const auto run = given.is_backward() ? run_backward : run_forward;
  if (given.steps == nullptr && !is_mixed(given) && !given.through_gelu) return run(queue, given, Step::none);
  const NormJob job = in_terms_of_kernels(given);
  const std::optional<Step> step = step_of(job);
  const auto fuses = [&](bool backward) {
    return can_fuse_step({job, pass_of(job, *step, backward), queue.properties(), tuning()});
  };
  // On users' buffers, a backward pass also comes after a forward pass that was refused.
  return step && fuses(true) && (job.is_backward() || fuses(false)) && run(queue, job, *step);
}

}  // namespace norma::gpu
