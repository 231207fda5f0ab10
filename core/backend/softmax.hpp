// Softmax and its relatives: the job, and the formulas of one row for both back ends.
#pragma once

#include "core/backend/fault.hpp"
#include "core/backend/math.hpp"

namespace norma::backend {

enum class SoftmaxOp { softmax, log_softmax, softmax_grad, log_softmax_grad, cross_entropy, cross_entropy_grad };

constexpr bool reads_rows_of_dy(SoftmaxOp op) {
  return op == SoftmaxOp::softmax_grad || op == SoftmaxOp::log_softmax_grad;
}
constexpr bool is_gradient(SoftmaxOp op) { return reads_rows_of_dy(op) || op == SoftmaxOp::cross_entropy_grad; }

/// A row's maximum, and Σexp(x − top). The maximum starts from the lowest finite number and not from −∞, so a part of a
/// row that is all −∞ has the total 0 and not NaN.
template <class A>
struct alignas(2 * sizeof(A)) RowStatistics {
  A top = std::numeric_limits<A>::lowest(), total = 0;
};

/// x, dy and out are [rows, width] of one dtype, except that the out of cross_entropy, which is the mean loss, and
/// the dy of cross_entropy_grad are one value of any floating-point dtype. The out of cross_entropy_grad may be x.
struct Softmax {
  SoftmaxOp op;
  int64_t rows, width;
  Array x, out, dy = {};
  Array statistics = {};  // the RowStatistics of each row: a forward op writes them if asked, and a gradient reads them
  Array labels = {};
  int64_t ignore_index = 0;
  double smoothing = 0;
  double* counted = nullptr;  // the rows that are not ignored: cross_entropy writes it, and its gradient reads it
  Array each = {};            // [rows]: cross_entropy writes each row's loss, and its gradient reads it in dy's place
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

/// exp(x) for elements of type T. For 16 bits a GPU uses its own exp2, whose error is under a fiftieth of their step.
template <class T>
NORMA_INLINE Wide<T> exp_for(Wide<T> x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) {
    // The instruction flushes subnormal results, which bf16 has. The square of the root does not.
    float root = x * (std::numbers::log2e_v<float> / 2);
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(root));
    return root * root;
  }
#endif
  return math::exp(x);
}

/// A back end finds the row's statistics unless Op is a gradient, adds up term() if has_terms(), and then has result()
/// or loss().
template <class T, SoftmaxOp Op>
class SoftmaxRow {
  using A = Wide<T>;

 public:
  NORMA_INLINE SoftmaxRow(const Softmax& job, int64_t row) : job_(job), row_(row) {
    RowStatistics<A> saved;
    if constexpr (is_gradient(Op)) saved = job.statistics.as<RowStatistics<A>>()[row];
    if constexpr (Op == SoftmaxOp::cross_entropy || Op == SoftmaxOp::cross_entropy_grad) {
      label_ = job.labels.load<int64_t>(row);
      smoothing_ = static_cast<A>(job.smoothing);
    }
    if constexpr (Op == SoftmaxOp::cross_entropy) {
      if (has_terms() && counts() && std::isfinite(labelled())) centre_ = labelled();
    }
    if constexpr (Op == SoftmaxOp::cross_entropy_grad) {
      scale_ = job.each ? job.each.as<A>()[row] : job.dy.load_float<A>(0) / static_cast<A>(*job.counted);
      other_target_ = smoothing_ == 0 ? 0 : smoothing_ / static_cast<A>(job.width);
      label_target_ = (1 - smoothing_) + other_target_;
    }
    if constexpr (is_gradient(Op)) set_statistics(saved);
  }

  NORMA_INLINE int64_t label() const { return label_; }
  NORMA_INLINE bool has_terms() const {
    return reads_rows_of_dy(Op) || (Op == SoftmaxOp::cross_entropy && smoothing_ != 0);
  }

  NORMA_INLINE void set_statistics(RowStatistics<A> statistics) {
    top_ = statistics.top;
    if constexpr (Op == SoftmaxOp::log_softmax || Op == SoftmaxOp::cross_entropy) {
      log_total_ = std::log(statistics.total);
    } else {
      inverse_total_ = 1 / statistics.total;
    }
  }

  NORMA_INLINE A term(A x, A dy) const {
    if constexpr (Op == SoftmaxOp::softmax_grad) return dy * probability(x);
    return Op == SoftmaxOp::log_softmax_grad ? dy : x - centre_;
  }

  NORMA_INLINE A result(A x, A dy, A sum_of_terms, bool is_label) const {
    if constexpr (Op == SoftmaxOp::softmax) return probability(x);
    if constexpr (Op == SoftmaxOp::log_softmax) return (x - top_) - log_total_;
    if constexpr (Op == SoftmaxOp::softmax_grad) return probability(x) * (dy - sum_of_terms);
    if constexpr (Op == SoftmaxOp::log_softmax_grad) return dy - probability(x) * sum_of_terms;
    const A gradient = (probability(x) - (is_label ? label_target_ : other_target_)) * scale_;
    return counts() ? gradient : A{0};
  }

  NORMA_INLINE Loss loss(A sum_of_terms, Fault* fault) const {
    if (!counts() && label_ != job_.ignore_index) note_fault(fault, Fault::Kind::label, label_, job_.width);
    A value = counts() ? log_total_ - (labelled() - top_) : 0;
    if (counts() && has_terms()) {
      const A mean_of_classes = log_total_ + ((top_ - centre_) - sum_of_terms / static_cast<A>(job_.width));
      value = (1 - smoothing_) * value + smoothing_ * mean_of_classes;
    }
    if (job_.each) job_.each.as<A>()[row_] = value;
    return {value, counts() ? 1.0 : 0.0};
  }

 private:
  NORMA_INLINE A probability(A x) const { return exp_for<T>(x - top_) * inverse_total_; }
  NORMA_INLINE bool counts() const { return (label_ != job_.ignore_index) & (label_ >= 0) & (label_ < job_.width); }
  NORMA_INLINE A labelled() const {
    const int64_t at = row_ * job_.width + label_;
#ifdef __CUDA_ARCH__
    return convert<A>(job_.x.as<T>()[at]);
#else
    return job_.x.load_float<A>(at);  // the CPU widens 16-bit rows, and has T = float for them
#endif
  }

  const Softmax& job_;
  int64_t row_, label_ = 0;
  A top_ = 0, inverse_total_ = 0, log_total_ = 0;
  A smoothing_ = 0, centre_ = 0;  // the logits are added up around one of them, so that a common offset costs no digits
  A scale_ = 0, label_target_ = 0, other_target_ = 0;
};

/// Calls `visit` with `op` as a compile-time constant.
template <class Visit>
void with_softmax_op(SoftmaxOp op, Visit&& visit) {
  if (op == SoftmaxOp::softmax) return visit(std::integral_constant<SoftmaxOp, SoftmaxOp::softmax>{});
  if (op == SoftmaxOp::log_softmax) return visit(std::integral_constant<SoftmaxOp, SoftmaxOp::log_softmax>{});
  if (op == SoftmaxOp::softmax_grad) return visit(std::integral_constant<SoftmaxOp, SoftmaxOp::softmax_grad>{});
  if (op == SoftmaxOp::log_softmax_grad) return visit(std::integral_constant<SoftmaxOp, SoftmaxOp::log_softmax_grad>{});
  if (op == SoftmaxOp::cross_entropy) return visit(std::integral_constant<SoftmaxOp, SoftmaxOp::cross_entropy>{});
  visit(std::integral_constant<SoftmaxOp, SoftmaxOp::cross_entropy_grad>{});
}

}  // namespace norma::backend
