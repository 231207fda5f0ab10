// The jobs whose routines for a row or a plane are shared with the GPU. Compiled once for each of Highway's targets,
// their loops become that target's vectors.
#include "core/cpu/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/planes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

// Each takes the job by value: a store could alias the caller's, which would be read again and again.

template <class T>
HWY_FLATTEN void run_planes(const Windows job, int64_t first, int64_t last) {
  for (int64_t plane = first; plane < last; ++plane) WindowPlane<T>(job, plane).run();
}

template <class T>
HWY_FLATTEN void softmax_rows(const Softmax job, int64_t first, int64_t last, Loss* losses, Fault* fault) {
  SingleThread threads;
  for (int64_t index = first; index < last; ++index) {
    const SoftmaxRow<T, SingleThread> row(job, index, threads);
    losses == nullptr ? row.write(true) : void(losses[index] = row.loss(fault));
  }
}

}  // namespace

void window_op(const Windows& job) {
  with_float_type(job.image.dtype, [&]<class T>(T /*type*/) {
    parallel_for(job.planes(), job.planes() * job.positions() * job.taps() * 8,
                 [&](int64_t first, int64_t last) { run_planes<T>(job, first, last); });
  });
}

void softmax(const Softmax& job) {
  Fault fault;
  const auto losses = job.op == SoftmaxOp::cross_entropy ? Scratch<Loss>(job.rows) : Scratch<Loss>();
  with_float_type(job.x.dtype, [&]<class T>(T /*type*/) {
    parallel_for(job.rows, job.rows * job.width * 32,
                 [&](int64_t first, int64_t last) { softmax_rows<T>(job, first, last, losses.data(), &fault); });
  });
  throw_if_noted(fault);
  if (losses.data() == nullptr) return;
  Loss total;
  for (const Loss& loss : std::span(losses.data(), job.rows)) total.add(loss);
  total.store_mean(job);
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace norma::cpu {

HWY_EXPORT(window_op);
HWY_EXPORT(softmax);

void window_op(const Windows& job) { HWY_DYNAMIC_DISPATCH(window_op)(job); }
void softmax(const Softmax& job) { HWY_DYNAMIC_DISPATCH(softmax)(job); }

}  // namespace norma::cpu
#endif
