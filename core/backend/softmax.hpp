// Softmax and its relatives on one row, for a group of threads: one on the CPU, a warp or a block on a GPU.
#pragma once

#include "core/backend/fault.hpp"
#include "core/backend/math.hpp"

namespace norma::backend {

enum class SoftmaxOp { softmax, log_softmax, softmax_grad, log_softmax_grad, cross_entropy, cross_entropy_grad };

/// x, dy and out are [rows, width] of one dtype, except that the out of cross_entropy, which is the mean loss, and
/// the dy of cross_entropy_grad are one value of any floating-point dtype.
struct Softmax {
  SoftmaxOp op;
  int64_t rows, width;
  Array x, out, dy = {}, labels = {};
  int64_t ignore_index = 0;
  double* counted = nullptr;  // the rows that are not ignored: cross_entropy writes it, and its gradient reads it
  Array one = {};             // cross_entropy sets it to 1, which saves the backward pass a launch
};

/// The sum of the losses of some rows, and how many of them count.
struct Loss {
  double total = 0, rows = 0;

  NORMA_INLINE void add(const Loss& other) { *this = {total + other.total, rows + other.rows}; }
  NORMA_INLINE void store_mean(const Softmax& job) const {
    job.out.store_float(0, total / rows);
    *job.counted = rows;
    if (job.one) job.one.store_float(0, 1.0F);
  }
};

/// All members of the thread group call each method together.
template <class T, class ThreadGroup>
class SoftmaxRow {
  using A = Wide<T>;

 public:
  NORMA_INLINE SoftmaxRow(const Softmax& job, int64_t row, ThreadGroup& threads)
      : job_(job), threads_(threads), start_(row * job.width), label_(job.labels ? job.labels.load<int64_t>(row) : 0) {
    A top = -std::numeric_limits<A>::infinity();
    NORMA_SIMD(reduction(max : top))
    for (int64_t i = threads.rank(); i < job.width; i += threads.size()) top = x(i) > top ? x(i) : top;
    top_ = threads.max(top);
    total_ = sum([&](int64_t i) { return math::exp(x(i) - top_); });
  }

  /// For cross_entropy.
  NORMA_INLINE Loss loss(Fault* fault) const {
    if (counts()) return {std::log(total_) - (x(label_) - top_), 1};
    if (label_ != job_.ignore_index) note_fault(fault, Fault::Kind::label, label_, job_.width);
    return {};
  }

  /// For every other op. A thread group that is not `active` only keeps its warp company.
  NORMA_INLINE void write(bool active) const {
    const auto dy = [&](int64_t i) { return convert<A>(job_.dy.as<T>()[start_ + i]); };
    const auto probability = [&](int64_t i) { return math::exp(x(i) - top_) / total_; };
    const auto fill = [&](auto value) {
      if (!active) return;
      NORMA_SIMD()
      for (int64_t i = threads_.rank(); i < job_.width; i += threads_.size()) {
        job_.out.as<T>()[start_ + i] = convert<T>(value(i));
      }
    };
    if (job_.op == SoftmaxOp::softmax) return fill(probability);
    if (job_.op == SoftmaxOp::log_softmax) {
      const A log_total = std::log(total_);
      return fill([&](int64_t i) { return (x(i) - top_) - log_total; });
    }
    if (job_.op == SoftmaxOp::softmax_grad) {
      const A expected = sum([&](int64_t i) { return dy(i) * probability(i); });
      return fill([&](int64_t i) { return probability(i) * (dy(i) - expected); });
    }
    if (job_.op == SoftmaxOp::log_softmax_grad) {
      const A dy_total = sum(dy);
      return fill([&](int64_t i) { return dy(i) - probability(i) * dy_total; });
    }
    const A scale = job_.dy.load_float<A>(0) / static_cast<A>(*job_.counted);
    fill([&](int64_t i) { return counts() ? (probability(i) - (i == label_ ? 1 : 0)) * scale : A{0}; });
  }

 private:
  NORMA_INLINE A x(int64_t i) const { return convert<A>(job_.x.as<T>()[start_ + i]); }
  NORMA_INLINE bool counts() const { return label_ != job_.ignore_index && label_ >= 0 && label_ < job_.width; }
  template <class Term>
  NORMA_INLINE A sum(Term term) const {
    typename ThreadGroup::template Total<A> total = 0;
    NORMA_SIMD(reduction(+ : total))
    for (int64_t i = threads_.rank(); i < job_.width; i += threads_.size()) total += term(i);
    return threads_.sum(static_cast<A>(total));
  }

  const Softmax& job_;
  ThreadGroup& threads_;
  int64_t start_, label_;
  A top_ = 0, total_ = 0;
};

}  // namespace norma::backend
