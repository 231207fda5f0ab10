// Runs a plan: its scratch memory, its launches, and the small kernels around the main one.
#include "cuda/norm/formulas.cuh"
#include "cuda/norm/launch.cuh"
#include "cuda/norm/mailbox.cuh"
#include "cuda/runtime/team.cuh"

namespace norma::gpu {
namespace {

/// Turns the mask into bits, an eighth of the bytes for each channel that reads it. See padding_pitch.
__global__ void pack_padding(const __grid_constant__ Norm norm, int64_t segment, int64_t pitch, std::uint8_t* bits) {
  wait_for_earlier_kernels();
  for (int64_t byte = global_thread(); byte < norm.samples * pitch; byte += global_threads()) {
    const std::uint8_t* sample = norm.padding + byte / pitch * norm.positions;
    const int64_t first = (byte % pitch - 1) * 8;
    unsigned value = 0;
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      const int64_t element = first + bit;
      if (element < 0 || element >= segment) continue;
      value |= (sample[element < norm.positions ? element : element % norm.positions] != 0 ? 1U : 0U) << bit;
    }
    bits[byte] = static_cast<std::uint8_t>(value);
  }
}

/// Between two passes: each row's parts become its statistics.
template <class A, bool Centred>
__global__ void merge_parts(const __grid_constant__ NormForward job, const Moments<A>* parts, int64_t slices,
                            int team_size, void* /*projections*/) {
  wait_for_earlier_kernels();
  Team team(team_size, shared_memory());
  each_team_task(team, job.rows(), [&](int64_t row, bool active) {
    const Parts<A, double, Team> source{parts + row * slices, slices, team};
    const Moments<A> moments = measure<A, Centred>(source, job);
    if (active && team.lane() == 0) Stats<A, Centred>::of(moments, job).save(job.stats, row, job);
  });
}

template <class A, bool Centred>
__global__ void merge_parts(const __grid_constant__ NormBackward job, const Pair<A>* parts, int64_t slices,
                            int team_size, void* projections) {
  wait_for_earlier_kernels();
  Team team(team_size, shared_memory());
  each_team_task(team, job.rows(), [&](int64_t row, bool active) {
    const auto stats = Stats<A, Centred>::load(job.stats, row, job);
    const Pair<A> sums = sum_parts<double>(parts + row * slices, slices, team);
    if (active && team.lane() == 0) static_cast<Pair<A>*>(projections)[row] = stats.projection(sums, job);
  });
}

struct Partials {
  int64_t rows, count, run;
  int tensors;
  const void* in[2];
  Array out[2];
};

/// out[c] = Σ in[r, c, k], in a fixed order. A block is [z: r, y: c, x: k].
template <class A>
__global__ void __launch_bounds__(512) sum_partials(const __grid_constant__ Partials job) {
  wait_for_earlier_kernels();
  auto* shared = reinterpret_cast<double*>(shared_memory());
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int64_t across = ceil_div(job.count, blockDim.y);
  for (int64_t task = blockIdx.x; task < job.tensors * across; task += gridDim.x) {
    const int tensor = task < across ? 0 : 1;
    const int64_t c = (task - tensor * across) * blockDim.y + threadIdx.y;
    double total = 0;
    for (int64_t k = threadIdx.x; c < job.count && k < job.run; k += blockDim.x) {
      const A* column = static_cast<const A*>(job.in[tensor]) + c * job.run + k;
      // Eight loads are in flight at a time.
      for (int64_t r = threadIdx.z; r < job.rows; r += 8 * blockDim.z) {
        const Pack<A, 8> values = make_pack<8>([&](int i) {
          const int64_t row = r + i * blockDim.z;
          return row < job.rows ? column[row * job.count * job.run] : A{0};
        });
        total +=
            ((values[0] + values[1]) + (values[2] + values[3])) + ((values[4] + values[5]) + (values[6] + values[7]));
      }
    }
    for (int distance = 1; distance < blockDim.x; distance *= 2) total += __shfl_xor_sync(kWholeWarp, total, distance);
    shared[thread] = total;
    __syncthreads();
    if (threadIdx.z == 0 && threadIdx.x == 0 && c < job.count) {
      for (int z = 1; z < blockDim.z; ++z) total += shared[thread + z * blockDim.y * blockDim.x];
      job.out[tensor].store_float(c, total);
    }
    __syncthreads();
  }
}

template <class A>
void finish_gradients(Queue& queue, const Partials& job) {
  if (job.tensors == 0) return;
  const int x = team_for(job.run, 32);
  // With many rows for few columns, a block takes one sector of each row, so that there are more blocks.
  const bool narrow = job.rows > 128 && job.count * x < 64 * queue.facts().processors;
  const int z = team_for(ceil_div(job.rows, 8), narrow && x <= 8 ? 64 : 16);
  const int y = std::max({1, (z > 16 ? 8 : 32) / x, 128 / (x * z)});
  launch(queue, sum_partials<A>, {job.tensors * ceil_div(job.count, y), dim3(x, y, z), x * y * z * int{sizeof(double)}},
         job);
}

template <class X, class Job, class ThePlan>
void run_plan(Queue& queue, const Job& job, const ThePlan& plan) {
  using A = Wide<X>;
  constexpr bool kBackward = std::is_same_v<Job, NormBackward>;
  using Part = std::conditional_t<kBackward, Pair<A>, Moments<A>>;
  NormLaunch<Job, ThePlan> arguments{job, plan};
  arguments.fault = queue.context().fault();

  if (plan.strategy == Strategy::exchange) {
    const int64_t words = Mailbox<Part>::size(plan);
    arguments.mailbox = queue.scratch<std::uint64_t>(words);
    check(cudaMemsetAsync(arguments.mailbox, 0, words * sizeof(std::uint64_t), queue.stream()), "cudaMemsetAsync");
  }
  if constexpr (std::is_same_v<ThePlan, RowPlan>) {
    if (job.padding != nullptr) {
      const int64_t bytes = job.samples * padding_pitch(plan);
      auto* bits = queue.scratch<std::uint8_t>(bytes);
      launch(queue, pack_padding, grid_for(bytes), job, plan.segment, padding_pitch(plan), bits);
      arguments.padding_bits = bits;
    }
  }
  Partials partials{plan.partial_rows, job.weight_per_group ? job.groups : job.all_channels(), plan.partial_run, 0};
  if constexpr (kBackward) {
    // A gradient with one partial for each element needs no second kernel.
    const auto partial_of = [&](Array grad) -> Array {
      if (!grad || partials.rows * partials.run == 1) return grad;
      A* values = queue.scratch<A>(partials.rows * partials.count * partials.run);
      partials.in[partials.tensors] = values;
      partials.out[partials.tensors++] = grad;
      return {values, dtype_of<A>()};
    };
    arguments.dweight = partial_of(job.dweight);
    arguments.dbias = partial_of(job.dbias);
  }

  const auto kernel = NormKernels<X>::find(job, plan);
  const Grid grid{plan.blocks, dim3(plan.threads), plan.shared_bytes, plan.strategy == Strategy::exchange};
  if (plan.strategy == Strategy::two_pass) {
    auto* parts = queue.scratch<Part>(job.rows() * plan.slices);
    arguments.parts = parts;
    arguments.projections = queue.scratch<Pair<A>>(kBackward ? job.rows() : 0);
    arguments.phase = Phase::reduce;
    launch(queue, kernel, grid, arguments);
    const int team = team_for(plan.slices, 256);
    void (*merge)(Job, const Part*, int64_t, int, void*) = merge_parts<A, false>;
    if (job.centred) merge = merge_parts<A, true>;
    launch(queue, merge, grid_of_teams(job.rows(), team), job, parts, plan.slices, team, arguments.projections);
    arguments.phase = Phase::apply;
    if constexpr (!kBackward) {
      if (job.residual != nullptr) arguments.job.x = job.sum;
      arguments.job.residual = nullptr;
    }
  }
  launch(queue, kernel, grid, arguments);
  finish_gradients<A>(queue, partials);
}

template <class Job>
void run_norm(Queue& queue, const Job& job) {
  with_float_type(job.x_dtype, [&](auto type) {
    if (job.channels_last) {
      run_plan<decltype(type)>(queue, job, plan_columns(job, Pass::of(job), queue.facts(), tuning()));
    } else {
      run_plan<decltype(type)>(queue, job, plan_rows(job, Pass::of(job), queue.facts(), tuning()));
    }
  });
}

}  // namespace

void norm_forward(Queue& queue, const NormForward& job) { run_norm(queue, job); }
void norm_backward(Queue& queue, const NormBackward& job) { run_norm(queue, job); }

}  // namespace norma::gpu
