// im2col, col2im and pooling. The loops of the routines that the GPU shares become the target's vectors.
#include <hwy/highway.h>

#include "core/backend/im2col.hpp"
#include "core/backend/pooling.hpp"
#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

/// It takes the job by value: a store could alias the caller's, which would be read again and again.
template <class T>
HWY_FLATTEN void run_planes(const Windows job, int64_t first, int64_t last) {
  for (int64_t plane = first; plane < last; ++plane) WindowPlane<T>(job, plane).run();
}

template <class T>
using PoolingLanes = Pooling<T, 16, int64_t>;

template <class T>
HWY_FLATTEN void pool_rows(const PoolingLanes<T> pooling, int64_t first, int64_t last) {
  for (int64_t row = first; row < last; ++row) pooling.write_row(row);
}

}  // namespace

void window_op(const Windows& job) {
  const int64_t bytes = job.planes() * job.positions() * job.taps() * 8;
  with_float_type(job.image.dtype, [&]<class T>(T /*type*/) {
    if (job.pools()) {
      const PoolingLanes<T> pooling(job);
      return parallel_for(pooling.rows(), bytes,
                          [&](int64_t first, int64_t last) { pool_rows<T>(pooling, first, last); });
    }
    parallel_for(job.planes(), bytes, [&](int64_t first, int64_t last) { run_planes<T>(job, first, last); });
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
