// Cumulative sums, by reduce-then-scan. CUB's single pass adds in an order that depends on the blocks' timing, so its
// floating-point results differ from run to run.
#include "core/backend/scan.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

/// Each column of the job is cut into `chunks` chunks, and `lanes` lanes of a warp take `steps` steps along one.
struct ScanPlan {
  int lanes;
  int64_t steps, chunks;
};

/// `totals` is [outer, chunks, inner]. A job with no `out` writes each chunk's own sum there. One with an `out` starts
/// each chunk from the total of the chunk before it, which by then includes all earlier ones.
template <class Total>
__global__ void scan_kernel(const __grid_constant__ Scan job, ScanPlan plan, Total* totals) {
  wait_for_earlier_kernels();
  const ThreadGroup lanes(plan.lanes);
  const Around sizes = job.sizes;
  each_task(lanes, sizes.outer * plan.chunks * sizes.inner, [&](int64_t task, bool active) {
    const int64_t column = task % sizes.inner;
    const int64_t chunk = task / sizes.inner % plan.chunks, outer = task / sizes.inner / plan.chunks;
    Total carry = job.out && chunk > 0 ? totals[task - sizes.inner] : 0;
    // All lanes of a warp take the same number of steps, because they shuffle together.
    for (int64_t step = 0; step < plan.steps; ++step) {
      const int64_t index = (chunk * plan.steps + step) * plan.lanes + lanes.rank();
      const bool inside = active && index < sizes.length;
      const int64_t at = job.offset(outer, index, column);
      Total sum = inside ? job.in.load<Total>(at) : 0;
      for (int distance = 1; distance < plan.lanes; distance *= 2) {
        const Total earlier = __shfl_up_sync(kWholeWarp, sum, distance, plan.lanes);
        if (lanes.rank() >= distance) sum += earlier;
      }
      sum += carry;
      if (inside && job.out) job.out.store(at, sum);
      carry = __shfl_sync(kWholeWarp, sum, plan.lanes - 1, plan.lanes);
    }
    if (!job.out && active && lanes.rank() == 0) totals[task] = carry;
  });
}

ScanPlan plan_scan(const Around& sizes, int sm_count) {
  constexpr int64_t kFewestSteps = 8, kThreadsPerSm = 2048;
  // Neighbouring lanes read neighbouring elements: those of one column, or else one each of many columns.
  const int lanes = sizes.inner < 4 ? threads_for(sizes.length, kWarpSize) : 1;
  const int64_t all_steps = ceil_div(sizes.length, lanes);
  const int64_t chunks_to_fill_gpu = ceil_div(kThreadsPerSm * sm_count, sizes.outer * sizes.inner * lanes);
  const int64_t steps = std::min(all_steps, std::max(kFewestSteps, ceil_div(all_steps, chunks_to_fill_gpu)));
  return {lanes, steps, ceil_div(all_steps, steps)};
}

}  // namespace

void scan(Queue& queue, const Scan& job) {
  const ScanPlan plan = plan_scan(job.sizes, queue.properties().sm_count);
  const int64_t tasks = job.sizes.outer * plan.chunks * job.sizes.inner;
  const Grid grid = grid_of_thread_groups(tasks, plan.lanes);
  with_total_type(job, [&](auto type) {
    using Total = decltype(type);
    Total* totals = queue.scratch<Total>(plan.chunks > 1 ? tasks : 0);
    if (plan.chunks > 1) {
      launch(queue, scan_kernel<Total>, grid, Scan{job.sizes, job.reverse, job.in, {}}, plan, totals);
      const Array sums{totals, dtype_of<Total>()};
      scan(queue, {{job.sizes.outer, plan.chunks, job.sizes.inner}, false, sums, sums});
    }
    launch(queue, scan_kernel<Total>, grid, job, plan, totals);
  });
}

}  // namespace norma::gpu
