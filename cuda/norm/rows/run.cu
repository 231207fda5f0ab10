// Runs a plan for rows: its scratch memory and its launches.
#include "core/backend/map.hpp"
#include "cuda/norm/prepare.cuh"
#include "cuda/norm/rows/run.cuh"
#include "cuda/norm/run.cuh"

namespace norma::gpu {
namespace {

template <class In, class Job>
NormKernel<Job, RowPlan> find_kernel(const Job& job, const RowPlan& plan) {
  const auto with_result = [&]<class Out>(Out /*type*/) {
    if constexpr (kIsBackward<Job>) {
      if (plan.persistent.enabled) return PersistentKernels<In, Out>::find(job, plan);
    }
    return RowKernels<Job, In, Out>::find(job, plan);
  };
  if constexpr (std::is_same_v<In, float>) {
    if (job.y_dtype == DType::f16) return with_result(F16{});
    if (job.y_dtype == DType::bf16) return with_result(BF16{});
  }
  return with_result(In{});
}

template <class Job>
using RowParams = NormParams<Job, RowPlan>;

/// The kernels read parameters that are both of x's type or both of its wide type.
void convert_parameters(Queue& queue, Norm& norm, const ParameterPlan& plan, Preparation& preparation) {
  const auto is_of = [](Array array, DType dtype) { return !array || array.dtype == dtype; };
  const bool narrow = is_of(norm.weight, norm.x_dtype) && is_of(norm.bias, norm.x_dtype);
  const DType dtype = narrow ? norm.x_dtype : wide_dtype(norm.x_dtype);
  preparation.repeats = plan.per_element ? norm.positions : 1;
  const auto converted = [&](Array& parameter) -> Array {
    const bool aligned = !plan.per_element || are_aligned(kPackBytes, parameter.data);
    if (!parameter || (preparation.repeats == 1 && parameter.dtype == dtype && aligned)) return {};
    preparation.parameters = plan.sums.count * preparation.repeats;
    return parameter = {queue.scratch<char>(preparation.parameters * size_of(dtype)), dtype};
  };
  preparation.weights = converted(norm.weight);
  preparation.biases = converted(norm.bias);
}

template <class Acc, class Job>
Preparation prepare_rows(Queue& queue, RowParams<Job>& params) {
  Job& job = params.job;
  Preparation preparation = prepare_exchange<Acc>(queue, params);
  if (job.padding != nullptr) {
    preparation.padding_words = job.samples * padding_pitch(job);
    params.padding_bits = preparation.padding_bits = queue.scratch<std::uint16_t>(preparation.padding_words);
  }
  convert_parameters(queue, job, params.plan.parameters, preparation);
  return preparation;
}

/// The preparation, one or two passes of the main kernel, and the parameters' gradients.
template <class Acc, class Job>
void run_launches(Queue& queue, RowParams<Job>& params, Affine<Array> branch_grads) {
  const Job& job = params.job;
  const RowPlan& plan = params.plan;
  const ParameterPlan& parameters = plan.parameters;
  // Only copies of 16 bytes pass by the L1 cache, which may be out of date until the kernel has waited.
  const bool may_copy_early = plan.async_copies && job.x_dtype == job.y_dtype;
  params.inputs_ready = run_preparation(queue, prepare_rows<Acc>(queue, params)) && may_copy_early;
  if constexpr (kIsBackward<Job>) {
    params.dweight = partial_grad_of<Acc>(queue, parameters, job.dweight);
    params.dbias = partial_grad_of<Acc>(queue, parameters, job.dbias);
    params.tensors.dbranch_scale = partial_grad_of<Acc>(queue, parameters, branch_grads.weight);
    params.tensors.branch_sums = partial_grad_of<Acc>(queue, parameters, branch_grads.bias);
  }

  const auto kernel = with_float_type(job.x_dtype, [&]<class In>(In /*type*/) { return find_kernel<In>(job, plan); });
  const auto launch_main = [&] {
    const bool sums_columns = parameters.sums_by_column && params.phase != Phase::apply;
    launch(queue, kernel, main_grid(plan, sums_columns ? parameters.sums.blocks : 0), params);
  };
  if (plan.strategy == Strategy::two_pass) {
    run_first_pass<Acc>(queue, params, launch_main);
    params.inputs_ready = may_copy_early;
  }
  launch_main();

  if constexpr (kIsBackward<Job>) {
    sum_partial_grads<Acc>(queue, parameters, {params.dweight, params.dbias}, {job.dweight, job.dbias});
    sum_partial_grads<Acc>(queue, parameters, {params.tensors.dbranch_scale, params.tensors.branch_sums}, branch_grads);
  }
}

}  // namespace

template <class Job>
void run_rows(Queue& queue, const Job& job, Pass pass, const RowTensors& tensors) {
  const auto is_there = [](const RowTensor& tensor) { return tensor.data != nullptr; };
  pass.tensors_moved = static_cast<int>(std::ranges::count_if(tensors.inputs, is_there) +
                                        std::ranges::count_if(tensors.outputs, is_there));
  auto params = params_for<RowParams<Job>>(queue, job, plan_rows(problem_of(queue, job, pass)));
  params.tensors = tensors;
  with_wide_float_type(job.x_dtype, [&]<class Acc>(Acc /*type*/) {
    run_launches<Acc>(queue, params, {tensors.dbranch_scale, tensors.branch_sums});
  });
}

template void run_rows(Queue& queue, const NormForward& job, Pass pass, const RowTensors& tensors);
template void run_rows(Queue& queue, const NormBackward& job, Pass pass, const RowTensors& tensors);

}  // namespace norma::gpu
