// im2col, col2im and pooling. Their plain loops become the target's vectors.
#include <hwy/highway.h>

#include "core/backend/im2col.hpp"
#include "core/cpu/kernels.hpp"
#include "core/cpu/pooling.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

/// It takes the job by value: a store could alias the caller's, which would be read again and again.
template <class T>
HWY_FLATTEN void run_planes(const Windows job, int64_t first, int64_t last) {
  for (int64_t plane = first; plane < last; ++plane) WindowPlane<T>(job, plane).run();
}

template <class T>
HWY_FLATTEN void pool_tiles(const PoolingTiles<T> pooling, int64_t first, int64_t last) {
  const Scratch<Wide<T>> totals(2 * pooling.tile_size());
  for (int64_t tile = first; tile < last; ++tile) pooling.write(tile, totals.data());
}

}  // namespace

void window_op(const Windows& job) {
  const int64_t bytes = job.planes() * job.positions() * job.taps() * 8;
  with_float_type(job.image.dtype, [&]<class T>(T /*type*/) {
    if (job.pools()) {
      const PoolingTiles<T> pooling(job);
      return parallel_for(pooling.tiles(), bytes,
                          [&](int64_t first, int64_t last) { pool_tiles<T>(pooling, first, last); });
    }
    parallel_for(job.planes(), bytes, [&](int64_t first, int64_t last) { run_planes<T>(job, first, last); });
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
