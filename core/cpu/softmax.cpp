// Softmax and cross-entropy. The loops of the routine that the GPU shares become the target's vectors.
#include <hwy/highway.h>

#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

/// It takes the job by value: a store could alias the caller's, which would be read again and again.
template <class T>
HWY_FLATTEN void softmax_rows(const Softmax job, int64_t first, int64_t last, Loss* losses, Fault* fault) {
  SingleThread threads;
  for (int64_t index = first; index < last; ++index) {
    const SoftmaxRow<T, SingleThread> row(job, index, threads);
    losses == nullptr ? row.write(true) : void(losses[index] = row.loss(fault));
  }
}

}  // namespace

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
