#include "cuda/runtime/team.cuh"

namespace norma::gpu {
namespace {

template <class T>
__global__ void __launch_bounds__(512)
    softmax_kernel(const __grid_constant__ Softmax job, int team_size, Fault* fault) {
  wait_for_earlier_kernels();
  Team team(team_size, shared_memory());
  each_team_task(team, job.rows, [&](int64_t row, bool active) {
    if (active) softmax_row<T>(job, row, team, fault);
  });
}

}  // namespace

void softmax(Queue& queue, const Softmax& job) {
  // Whole warps, so that a team with no row can leave.
  const int team = std::max(32, team_for(job.width / 8, 512));
  with_float_type(job.x.dtype, [&](auto type) {
    launch(queue, softmax_kernel<decltype(type)>, grid_of_teams(job.rows, team), job, team, queue.context().fault());
  });
}

}  // namespace norma::gpu
