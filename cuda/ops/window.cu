#include "core/backend/im2col.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"

namespace norma::gpu {
namespace {

template <class T, class Index>
__global__ void window_kernel(const __grid_constant__ Windows job) {
  wait_for_earlier_kernels();
  const int64_t workers = job.planes() * job.positions();
  for (int64_t worker = global_thread(); worker < workers; worker += global_threads())
    window_op_as_worker<T>(job, Index(worker));
}

using ShortPack = Pack<std::uint16_t, kPackBytes / 2>;

__global__ void unfold_kernel(const std::uint16_t* rows, AxisOf<int> x, int channels, int packs_of_window, int packs,
                              ShortPack* windows) {
  wait_for_earlier_kernels();
  const auto pack = static_cast<int>(global_thread());
  if (pack >= packs) return;
  const int window = pack / packs_of_window, row = window / x.count, row_length = x.input * channels;
  const int start = (x.origin(0) + (window - row * x.count) * x.stride) * channels;
  windows[pack] = make_pack<kPackBytes / 2>([&](int e) -> std::uint16_t {
    const int within = (pack - window * packs_of_window) * (kPackBytes / 2) + e, at = start + within;
    return within < x.kernel * channels && at >= 0 && at < row_length ? rows[int64_t{row} * row_length + at] : 0;
  });
}

}  // namespace

Array unfold_rows(Queue& queue, Array rows, int64_t count, const WindowAxis& x, int channels, int width) {
  const int packs_of_window = width * 2 / kPackBytes, packs = static_cast<int>(count * x.count) * packs_of_window;
  auto* windows = queue.scratch<ShortPack>(packs);
  launch(queue, unfold_kernel, grid_for(packs), rows.as<std::uint16_t>(), x.as<int>(), channels, packs_of_window, packs,
         windows);
  return {windows, rows.dtype};
}

void window_op(Queue& queue, const Windows& job) {
  with_float_type(job.image.dtype, [&]<class T>(T /*type*/) {
    launch(queue, job.is_small() ? window_kernel<T, int> : window_kernel<T, int64_t>,
           grid_for(job.planes() * job.positions()), job);
  });
}

}  // namespace norma::gpu
