#include "core/backend/generate.hpp"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {
namespace {

__global__ void generate_kernel(const __grid_constant__ Generate job) {
  wait_for_earlier_kernels();
  for (int64_t i = global_thread(); i < job.count; i += global_threads()) generate_element(job, i);
  // A block that is alone counts the draw itself, which saves a launch.
  if (gridDim.x > 1 || job.state == nullptr) return;
  __syncthreads();
  if (threadIdx.x == 0) ++job.state->draws;
}

__global__ void count_draw(RandomState* state) {
  wait_for_earlier_kernels();
  ++state->draws;
}

}  // namespace

void generate(Queue& queue, const Generate& job) {
  const Grid grid = grid_for(job.count);
  launch(queue, generate_kernel, grid, job);
  if (job.state != nullptr && grid.blocks > 1) launch(queue, count_draw, {1, 1}, job.state);
}

}  // namespace norma::gpu
