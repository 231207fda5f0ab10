// im2col, col2im and pooling. The loops of the routine that the GPU shares become the target's vectors.
#include <hwy/highway.h>

#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

/// It takes the job by value: a store could alias the caller's, which would be read again and again.
template <class T>
HWY_FLATTEN void run_planes(const Windows job, int64_t first, int64_t last) {
  for (int64_t plane = first; plane < last; ++plane) WindowPlane<T>(job, plane).run();
}

}  // namespace

void window_op(const Windows& job) {
  with_float_type(job.image.dtype, [&]<class T>(T /*type*/) {
    parallel_for(job.planes(), job.planes() * job.positions() * job.taps() * 8,
                 [&](int64_t first, int64_t last) { run_planes<T>(job, first, last); });
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
