// Softmax and cross-entropy. The formulas are those that the GPU has, and their loops become the target's vectors.
#include "core/cpu/convert.hpp"
#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

/// One long chain of sums needs f64.
template <class A, class Term>
HWY_INLINE A sum_of_row(int64_t width, Term term) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < width; ++i) total += term(i);
  return static_cast<A>(total);
}

/// x, dy and out are the row's own memory, or buffers if that has 16 bits.
template <class A, SoftmaxOp Op>
HWY_FLATTEN void softmax_row(const Softmax& job, int64_t index, const A* x, const A* dy, A* out, Loss* losses,
                             Fault* fault) {
  const int64_t width = job.width;
  SoftmaxRow<A, Op> row(job, index);
  if constexpr (!is_gradient(Op)) {
    A top = RowStatistics<A>().top;
#pragma omp simd reduction(max : top)
    for (int64_t i = 0; i < width; ++i) top = x[i] > top ? x[i] : top;
    const A total = sum_of_row<A>(width, [=](int64_t i) HWY_ATTR {
      const A exponential = math::exp(x[i] - top);
      if constexpr (Op == SoftmaxOp::softmax) out[i] = exponential;
      return exponential;
    });
    if (job.statistics) job.statistics.as<RowStatistics<A>>()[index] = {top, total};
    if constexpr (Op == SoftmaxOp::softmax) {
      for (int64_t i = 0; i < width; ++i) out[i] *= 1 / total;
      return;
    }
    row.set_statistics({top, total});
  }
  const A sum = row.has_terms() ? sum_of_row<A>(width, [=](int64_t i) HWY_ATTR { return row.term(x[i], dy[i]); }) : 0;
  if constexpr (Op == SoftmaxOp::cross_entropy) {
    losses[index] = row.loss(sum, fault);
  } else {
    // The label's element stands apart, since a comparison with its index would keep the loop from becoming vectors.
    const bool has_label = Op == SoftmaxOp::cross_entropy_grad && row.label() >= 0 && row.label() < width;
    const A at_label = has_label ? row.result(x[row.label()], 0, 0, true) : 0;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) out[i] = row.result(x[i], dy[i], sum, false);
    if (has_label) out[row.label()] = at_label;
  }
}

template <class A>
void softmax_rows(const Softmax& job, int64_t first, int64_t last, Loss* losses, Fault* fault) {
  decltype(&softmax_row<A, SoftmaxOp::softmax>) run = nullptr;
  with_softmax_op(job.op, [&](auto op) { run = softmax_row<A, op()>; });
  const int64_t width = job.width;
  const bool is_wide = job.x.dtype == dtype_of<A>(), writes_rows = job.op != SoftmaxOp::cross_entropy;
  const auto buffers = is_wide ? Scratch<A>() : Scratch<A>(2 * width);
  for (int64_t index = first; index < last; ++index) {
    const int64_t start = index * width;
    const A* x = widen(job.x + start, width, buffers.data());
    const A* dy = reads_rows_of_dy(job.op) ? widen(job.dy + start, width, buffers.data() + (is_wide ? 0 : width)) : x;
    A* out = is_wide && writes_rows ? job.out.as<A>() + start : buffers.data();
    run(job, index, x, dy, out, losses, fault);
    if (!is_wide && writes_rows) narrow(out, width, job.out + start);
  }
}

}  // namespace

void softmax(const Softmax& job) {
  Fault fault;
  const auto losses = job.op == SoftmaxOp::cross_entropy ? Scratch<Loss>(job.rows) : Scratch<Loss>();
  with_wide_float_type(job.x.dtype, [&]<class A>(A /*type*/) {
    parallel_for(job.rows, job.rows * job.width * 32,
                 [&](int64_t first, int64_t last) { softmax_rows<A>(job, first, last, losses.data(), &fault); });
  });
  throw_if_noted(fault);
  if (losses.data() == nullptr) return;
  Loss total;
  for (const Loss& loss : std::span(losses.data(), job.rows)) total.add(loss);
  total.store_mean(job);
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
