// Runs a plan: its scratch memory and its launches.
#include <norma/error.hpp>
#include <string>
#include <utility>

#include "core/backend/map.hpp"
#include "core/backend/moments.hpp"
#include "cuda/norm/exchange.cuh"
#include "cuda/norm/parameter_grads.cuh"
#include "cuda/norm/prepare.cuh"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {
namespace {

template <class Job, class Acc>
using PartialOf = std::conditional_t<std::is_same_v<Job, NormBackward>, GradSums<Acc>, Moments<Acc>>;

/// Between two passes: each group's partials become its statistics, or its DxTerms.
template <class Acc, bool Centred, class Job>
__global__ void __launch_bounds__(kMaxThreads)
    merge_partials(const __grid_constant__ NormParams<Job, Plan> params, int threads_per_group) {
  wait_for_earlier_kernels();
  const Job& job = params.job;
  ThreadGroup threads(threads_per_group, shared_memory());
  each_task(threads, job.rows(), [&](int64_t row, bool active) {
    const auto* partials = static_cast<const PartialOf<Job, Acc>*>(params.partials) + row * params.plan.slices;
    auto whole = merge<Centred, double>(partials, params.plan.slices, threads, job);
    if (!active || threads.rank() != 0) return;
    if constexpr (std::is_same_v<Job, NormForward>) {
      Stats<Acc, Centred>::of(whole, job).save(job.stats, row, job);
    } else {
      if (params.plan.parameters.per_group) {
        const Acc weight =
            job.weight ? job.weight.template load_float<Acc>(row % job.groups) + Acc(job.weight_offset) : 1;
        whole = store_partial_grads<Centred>(params, whole, weight, row, true);
      }
      static_cast<DxTerms<Acc>*>(params.dx_terms)[row] =
          Stats<Acc, Centred>::load(job.stats, row, job).dx_terms(whole, job);
    }
  });
}

template <class Acc>
__global__ void moments_kernel(const __grid_constant__ NormMoments job) {
  wait_for_earlier_kernels();
  for (int64_t row = global_thread(); row < job.rows(); row += global_threads()) write_moments<Acc>(job, row);
}

/// The launches of one call: the preparation, one or two passes of the main kernel, and the parameters' gradients.
template <class In, class Job, class AnyPlan>
class NormRun {
  using Acc = Wide<In>;
  using Partial = PartialOf<Job, Acc>;
  static constexpr bool kBackward = std::is_same_v<Job, NormBackward>;

 public:
  NormRun(Queue& queue, const Job& job, const AnyPlan& plan) : queue_(queue), job_(job), plan_(plan) {
    if (plan.blocks > kMaxBlocks) {
      throw Error("norm: got " + std::to_string(job.samples) + " samples, which take " + std::to_string(plan.blocks) +
                  " blocks on a GPU, but needs at most 2^30 blocks: split the batch");
    }
    params_.fault = queue.context().fault();
    if (!job.weight) params_.job.weight_offset = 0;
  }

  void run() {
    prepare_scratch();
    if constexpr (kBackward) {
      params_.dweight = partial_of(job_.dweight);
      params_.dbias = partial_of(job_.dbias);
    }
    if (plan_.strategy == Strategy::two_pass) run_first_pass();
    launch_main();
    if constexpr (kBackward) finish_parameter_grads();
  }

 private:
  const ParameterSums& sums() const { return plan_.parameters.sums; }
  /// A gradient with one partial for each parameter is written in place.
  bool has_partials() const { return !plan_.parameters.sums_by_column && sums().rows * sums().inner > 1; }

  void prepare_scratch() {
    Preparation job{job_};
    if (plan_.strategy == Strategy::multi_block) {
      const int64_t partials = job_.rows() * plan_.slices;
      job.exchange_words = (job_.centred ? PartialExchange<Acc, Partial, true>::words(partials)
                                         : PartialExchange<Acc, Partial, false>::words(partials));
      params_.partials = job.exchange = queue_.scratch<unsigned>(job.exchange_words);
    }
    if (job_.padding != nullptr && !job_.channels_last) {
      job.padding_words = job_.samples * padding_pitch(job_);
      params_.padding_bits = job.padding_bits = queue_.scratch<std::uint16_t>(job.padding_words);
    }
    convert_parameters(job);
    if (job.threads() == 0) return;
    launch(queue_, prepare, starting_early(grid_for(job.threads())), job);
    allow_early_copies();
  }

  /// The kernels read parameters that are both of x's type or both of its wide type. Those of
  /// a centred norm have no instructions to spare for an offset.
  void convert_parameters(Preparation& job) {
    const auto is_of = [](Array array, DType dtype) { return !array || array.dtype == dtype; };
    const bool narrow = is_of(job_.weight, job_.x_dtype) && is_of(job_.bias, job_.x_dtype);
    const bool adds_offset = job_.centred && plan_.parameters.per_element && params_.job.weight_offset != 0;
    if (adds_offset) job.offset = std::exchange(params_.job.weight_offset, 0);
    const DType dtype = narrow && !adds_offset ? job_.x_dtype : dtype_of<Acc>();
    job.repeats = plan_.parameters.per_element && !job_.channels_last ? job_.positions : 1;
    job.shifted_pitch = plan_.parameters.shifted_pitch;
    job.shifts = plan_.parameters.shifted_pitch != 0 ? kPackBytes / sizeof(In) : 1;
    const bool rearranged = job.repeats > 1 || job.shifts > 1 || adds_offset;
    const auto converted = [&](Array& parameter) -> Array {
      const bool aligned =
          !plan_.parameters.per_element || reinterpret_cast<std::uintptr_t>(parameter.data) % kPackBytes == 0;
      if (!parameter || (!rearranged && parameter.dtype == dtype && aligned)) return {};
      job.parameters = sums().count * job.repeats;
      const int64_t count = std::max(job.parameters, job.shifts * job.shifted_pitch);
      return parameter = {queue_.scratch<char>(count * size_of(dtype)), dtype};
    };
    job.weights = converted(params_.job.weight);
    job.biases = converted(params_.job.bias);
  }

  /// Only copies of 16 bytes pass by the L1 cache, which may be out of date until the kernel has waited.
  void allow_early_copies() {
    params_.inputs_ready = plan_.async_copies && job_.x_dtype == job_.y_dtype;
    if constexpr (std::is_same_v<AnyPlan, ColumnPlan>) params_.inputs_ready &= plan_.tiling.pack_size > 1;
  }

  Array partial_of(Array grad) {
    if (!grad || plan_.parameters.sums_by_column) return {};
    if (!has_partials()) return grad;
    return {queue_.scratch<Acc>(sums().rows * sums().count * sums().inner), dtype_of<Acc>()};
  }

  void finish_parameter_grads() {
    if (!has_partials() || (!job_.dweight && !job_.dbias)) return;
    const ParameterSums& sums = plan_.parameters.sums;
    launch(queue_, sum_partials<Acc>, {sums.blocks, dim3(sums.x * sums.y * sums.z), sums.shared_bytes, Start::early},
           sums, params_.dweight.template as<Acc>(), params_.dbias.template as<Acc>(), job_.dweight, job_.dbias);
  }

  void run_first_pass() {
    params_.partials = queue_.scratch<Partial>(job_.rows() * plan_.slices);
    params_.dx_terms = queue_.scratch<DxTerms<Acc>>(kBackward ? job_.rows() : 0);
    params_.phase = Phase::reduce;
    launch_main();
    const int threads = threads_for(plan_.slices, kMaxThreads);
    launch(queue_, job_.centred ? merge_partials<Acc, true, Job> : merge_partials<Acc, false, Job>,
           starting_early(grid_of_thread_groups(job_.rows(), threads)),
           {.job = params_.job,
            .plan = plan_,
            .partials = params_.partials,
            .dx_terms = params_.dx_terms,
            .dweight = params_.dweight,
            .dbias = params_.dbias},
           threads);
    params_.phase = Phase::apply;
    allow_early_copies();
    if constexpr (!kBackward) {
      if (job_.residual != nullptr) params_.job.x = job_.sum;
      params_.job.residual = nullptr;
    }
  }

  NormKernel<Job, AnyPlan> find_kernel() const {
    if constexpr (std::is_same_v<In, float> && std::is_same_v<AnyPlan, RowPlan>) {
      if (job_.y_dtype == DType::f16) return NormKernels<In, Job, F16>::find(params_.job, plan_);
      if (job_.y_dtype == DType::bf16) return NormKernels<In, Job, BF16>::find(params_.job, plan_);
    }
    return NormKernels<In, Job>::find(params_.job, plan_);
  }

  void launch_main() {
    const int64_t more_blocks = plan_.parameters.sums_by_column && params_.phase != Phase::apply ? sums().blocks : 0;
    launch(queue_, find_kernel(),
           {plan_.blocks + more_blocks, dim3(plan_.threads), plan_.shared_bytes,
            plan_.exchange.cooperative ? Start::cooperative : Start::early},
           params_);
  }

  Queue& queue_;
  const Job& job_;
  const AnyPlan& plan_;
  NormParams<Job, AnyPlan> params_{job_, plan_};
};

template <class Job>
void run_norm(Queue& queue, const Job& job) {
  Problem problem{job, Pass::of(job), queue.properties(), tuning()};
  problem.device.cooperative &= queue.allows_cooperative();
  with_float_type(job.x_dtype, [&](auto type) {
    using In = decltype(type);
    if (job.channels_last) {
      NormRun<In, Job, ColumnPlan>(queue, job, plan_columns(problem)).run();
    } else {
      NormRun<In, Job, RowPlan>(queue, job, plan_rows(problem)).run();
    }
  });
}

}  // namespace

Tuning& tuning() {
  thread_local Tuning overrides;
  return overrides;
}

void norm_forward(Queue& queue, const NormForward& job) { run_norm(queue, job); }
void norm_backward(Queue& queue, const NormBackward& job) { run_norm(queue, job); }

void norm_moments(Queue& queue, const NormMoments& job) {
  launch(queue, job.x_dtype == DType::f64 ? moments_kernel<double> : moments_kernel<float>,
         starting_early(grid_for(job.rows())), job);
}

}  // namespace norma::gpu
