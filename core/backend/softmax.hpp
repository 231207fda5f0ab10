// Softmax and its relatives on one row, for a team of threads: one on the CPU, a warp or a block on a GPU.
#pragma once

#include "core/backend/fault.hpp"
#include "core/backend/math.hpp"

namespace norma::backend {

enum class SoftmaxOp { softmax, log_softmax, softmax_grad, log_softmax_grad, cross_entropy, cross_entropy_grad };

/// x, dy and out are [rows, width] of one dtype, except that cross_entropy writes [rows, 2] wide values (the
/// loss, and 1 if the row counts), and that the dy of cross_entropy_grad is one wide value for all rows.
struct Softmax {
  SoftmaxOp op;
  int64_t rows, width;
  Array x, out, dy = {}, labels = {};
  int64_t ignore_index = 0;
};

template <class T, class Team>
NORMA_INLINE void softmax_row(const Softmax& job, int64_t row, Team& team, Fault* fault) {
  using A = Wide<T>;
  const int64_t start = row * job.width;
  const auto x = [&](int64_t i) { return convert<A>(job.x.as<T>()[start + i]); };
  const auto dy = [&](int64_t i) { return convert<A>(job.dy.as<T>()[start + i]); };
  const auto sum = [&](auto term) {
    typename Team::template Total<A> total = 0;
    for (int64_t i = team.lane(); i < job.width; i += team.size()) total += term(i);
    return team.sum(static_cast<A>(total));
  };
  const auto write = [&](auto value) {
    for (int64_t i = team.lane(); i < job.width; i += team.size()) job.out.as<T>()[start + i] = convert<T>(value(i));
  };

  A top = -std::numeric_limits<A>::infinity();
  for (int64_t i = team.lane(); i < job.width; i += team.size()) top = x(i) > top ? x(i) : top;
  top = team.max(top);
  const A total = sum([&](int64_t i) { return math::exp(x(i) - top); });
  const A log_total = std::log(total);
  const auto probability = [&](int64_t i) { return math::exp(x(i) - top) / total; };

  if (job.op == SoftmaxOp::softmax) return write(probability);
  if (job.op == SoftmaxOp::log_softmax) return write([&](int64_t i) { return (x(i) - top) - log_total; });
  if (job.op == SoftmaxOp::softmax_grad) {
    const A expected = sum([&](int64_t i) { return dy(i) * probability(i); });
    return write([&](int64_t i) { return probability(i) * (dy(i) - expected); });
  }
  if (job.op == SoftmaxOp::log_softmax_grad) {
    const A dy_total = sum(dy);
    return write([&](int64_t i) { return dy(i) - probability(i) * dy_total; });
  }

  const auto label = job.labels.load<int64_t>(row);
  const bool counts = label != job.ignore_index && label >= 0 && label < job.width;
  if (job.op == SoftmaxOp::cross_entropy_grad) {
    const A scale = *job.dy.as<A>();
    return write([&](int64_t i) { return counts ? (probability(i) - (i == label ? 1 : 0)) * scale : A{0}; });
  }
  if (team.lane() != 0) return;
  if (!counts && label != job.ignore_index) note_fault(fault, Fault::Kind::label, label, job.width);
  job.out.as<A>()[2 * row] = counts ? log_total - (x(label) - top) : 0;
  job.out.as<A>()[2 * row + 1] = counts ? 1 : 0;
}

}  // namespace norma::backend
