// Runs a plan: its scratch memory and its launches.
#include <norma/error.hpp>
#include <string>
#include <utility>

#include "cuda/norm/parameter_grads.cuh"
#include "cuda/norm/prepare.cuh"
#include "cuda/norm/slices.cuh"

namespace norma::gpu {
namespace {

template <class Job, class A>
using PartOf = std::conditional_t<std::is_same_v<Job, NormBackward>, Pair<A>, Moments<A>>;

/// Between two passes: each group's parts become its statistics, or its projection.
template <class A, bool Centred, class Job>
__global__ void __launch_bounds__(kMaxThreads)
    merge_parts(const __grid_constant__ NormLaunch<Job, Plan> launch, int team_size) {
  wait_for_earlier_kernels();
  const Job& job = launch.job;
  ThreadGroup team(team_size, shared_memory());
  each_thread_group_task(team, job.rows(), [&](int64_t row, bool active) {
    const auto* parts = static_cast<const PartOf<Job, A>*>(launch.parts) + row * launch.plan.slices;
    auto whole = merge<Centred, double>(parts, launch.plan.slices, team, job);
    if (!active || team.rank() != 0) return;
    if constexpr (std::is_same_v<Job, NormForward>) {
      Stats<A, Centred>::of(whole, job).save(job.stats, row, job);
    } else {
      if (launch.plan.group_weight) {
        const A weight = job.weight ? job.weight.template load_float<A>(row % job.groups) + A(job.weight_offset) : 1;
        whole = weigh<Centred>(launch, whole, weight, row, true);
      }
      static_cast<Pair<A>*>(launch.projections)[row] =
          Stats<A, Centred>::load(job.stats, row, job).projection(whole, job);
    }
  });
}

template <class X, class Job, class ThePlan>
class NormRun {
  using A = Wide<X>;
  using Part = PartOf<Job, A>;
  static constexpr bool kBackward = std::is_same_v<Job, NormBackward>;

 public:
  NormRun(Queue& queue, const Job& job, const ThePlan& plan) : queue_(queue), job_(job), plan_(plan) {
    if (plan.blocks > 1 << 30) {
      throw Error("norm: got " + std::to_string(job.samples) + " samples, which take " + std::to_string(plan.blocks) +
                  " blocks on a GPU, but needs at most 2^30 blocks: split the batch");
    }
    launch_.fault = queue.context().fault();
    if (!job.weight) launch_.job.weight_offset = 0;
  }

  void run() {
    prepare_scratch();
    if constexpr (kBackward) {
      launch_.dweight = partial_of(job_.dweight);
      launch_.dbias = partial_of(job_.dbias);
    }
    if (plan_.strategy == Strategy::two_pass) run_first_pass();
    launch_main();
    if constexpr (kBackward) finish_parameter_grads();
  }

 private:
  /// A gradient with one partial for each parameter is written in place.
  bool has_partials() const { return !plan_.column_sums && plan_.sums.rows * plan_.sums.run > 1; }

  void prepare_scratch() {
    Preparation job{job_};
    if (plan_.strategy == Strategy::exchange) {
      const int64_t parts = job_.rows() * plan_.slices;
      job.mailbox_words =
          (job_.centred ? Mailbox<A, Part, true>::bytes(parts) : Mailbox<A, Part, false>::bytes(parts)) / 4;
      launch_.parts = job.mailbox = queue_.scratch<unsigned>(job.mailbox_words);
    }
    if (job_.padding != nullptr && !job_.channels_last) {
      job.padding_words = job_.samples * padding_pitch(job_);
      launch_.padding_bits = job.padding_bits = queue_.scratch<std::uint16_t>(job.padding_words);
    }
    convert_parameters(job);
    if (job.threads() == 0) return;
    launch(queue_, prepare, grid_for(job.threads()), job);
    allow_early_copies();
  }

  /// The kernels read parameters that are both of x's type or both of its wide type. Those of
  /// a centred norm have no instructions to spare for an offset.
  void convert_parameters(Preparation& job) {
    const auto is_of = [](Array array, DType dtype) { return !array || array.dtype == dtype; };
    const bool narrow = is_of(job_.weight, job_.x_dtype) && is_of(job_.bias, job_.x_dtype);
    const bool adds_offset = job_.centred && plan_.per_element && launch_.job.weight_offset != 0;
    if (adds_offset) job.offset = std::exchange(launch_.job.weight_offset, 0);
    const DType dtype = narrow && !adds_offset ? job_.x_dtype : dtype_of<A>();
    job.repeats = plan_.per_element && !job_.channels_last ? job_.positions : 1;
    job.shifted_pitch = plan_.shifted_pitch;
    job.shifts = plan_.shifted_pitch != 0 ? 16 / sizeof(X) : 1;
    const bool rearranged = job.repeats > 1 || job.shifts > 1 || adds_offset;
    const auto converted = [&](Array& parameter) -> Array {
      const bool aligned = !plan_.per_element || reinterpret_cast<std::uintptr_t>(parameter.data) % 16 == 0;
      if (!parameter || (!rearranged && parameter.dtype == dtype && aligned)) return {};
      job.parameters = plan_.sums.count * job.repeats;
      const int64_t count = std::max(job.parameters, job.shifts * job.shifted_pitch);
      return parameter = {queue_.scratch<char>(count * size_of(dtype)), dtype};
    };
    job.weights = converted(launch_.job.weight);
    job.biases = converted(launch_.job.bias);
  }

  /// Only copies of 16 bytes pass by the L1 cache, which may be out of date until the kernel has waited.
  void allow_early_copies() {
    launch_.inputs_ready = plan_.async_copies && job_.x_dtype == job_.y_dtype;
    if constexpr (std::is_same_v<ThePlan, ColumnPlan>) launch_.inputs_ready &= plan_.width > 1;
  }

  Array partial_of(Array grad) {
    if (!grad || plan_.column_sums) return {};
    if (!has_partials()) return grad;
    return {queue_.scratch<A>(plan_.sums.rows * plan_.sums.count * plan_.sums.run), dtype_of<A>()};
  }

  void finish_parameter_grads() {
    if (!has_partials() || (!job_.dweight && !job_.dbias)) return;
    const GradientSums& sums = plan_.sums;
    launch(queue_, sum_partials<A>, {sums.blocks, dim3(sums.x * sums.y * sums.z), sums.shared_bytes}, sums,
           launch_.dweight.template as<A>(), launch_.dbias.template as<A>(), job_.dweight, job_.dbias);
  }

  void run_first_pass() {
    launch_.parts = queue_.scratch<Part>(job_.rows() * plan_.slices);
    launch_.projections = queue_.scratch<Pair<A>>(kBackward ? job_.rows() : 0);
    launch_.phase = Phase::reduce;
    launch_main();
    const int team = thread_group_size_for(plan_.slices, kMaxThreads);
    launch(queue_, job_.centred ? merge_parts<A, true, Job> : merge_parts<A, false, Job>,
           grid_of_thread_groups(job_.rows(), team),
           {launch_.job, plan_, Phase::both, false, launch_.parts, launch_.projections, nullptr, launch_.dweight,
            launch_.dbias},
           team);
    launch_.phase = Phase::apply;
    allow_early_copies();
    if constexpr (!kBackward) {
      if (job_.residual != nullptr) launch_.job.x = job_.sum;
      launch_.job.residual = nullptr;
    }
  }

  void launch_main() {
    const int64_t more_blocks = plan_.column_sums && launch_.phase != Phase::apply ? plan_.sums.blocks : 0;
    launch(queue_, NormKernels<X>::find(launch_.job, plan_),
           {plan_.blocks + more_blocks, dim3(plan_.threads), plan_.shared_bytes, plan_.cooperative}, launch_);
  }

  Queue& queue_;
  const Job& job_;
  const ThePlan& plan_;
  NormLaunch<Job, ThePlan> launch_{job_, plan_};
};

template <class Job>
void run_norm(Queue& queue, const Job& job) {
  with_float_type(job.x_dtype, [&](auto type) {
    using X = decltype(type);
    if (job.channels_last) {
      NormRun<X, Job, ColumnPlan>(queue, job, plan_columns(job, Pass::of(job), queue.properties(), tuning())).run();
    } else {
      NormRun<X, Job, RowPlan>(queue, job, plan_rows(job, Pass::of(job), queue.properties(), tuning())).run();
    }
  });
}

}  // namespace

void norm_forward(Queue& queue, const NormForward& job) { run_norm(queue, job); }
void norm_backward(Queue& queue, const NormBackward& job) { run_norm(queue, job); }

}  // namespace norma::gpu
