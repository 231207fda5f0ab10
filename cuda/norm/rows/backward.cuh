// The backward pass of rows whose runs have one weight each. A run's two sums are its partial gradients.
#pragma once

#include "cuda/norm/rows/skeleton.cuh"

namespace norma::gpu {

template <class K>
class RowBackward : public RowWorker<K, NormBackward> {
  using Base = RowWorker<K, NormBackward>;
  using X = typename K::X;
  using Y = typename K::Y;
  using A = typename K::A;

 public:
  using Base::Base;
  using Base::coefficients, Base::job, Base::launch, Base::plan, Base::run, Base::span, Base::team, Base::V;
  using Part = Pair<A>;

  NORMA_DEVICE void fetch() const { fetch_for_backward<K>(span, job); }

  NORMA_DEVICE void locate() { this->locate_channel(); }
  NORMA_DEVICE void enter() {
    RawStats<A, K::kCentred> saved;
    if (this->is_present()) saved.load(job.stats, run.row, job);
    if (this->is_present() && this->is(Phase::apply))
      projection_ = static_cast<const Pair<A>*>(launch.projections)[run.row];
    this->enter_channel();
    coefficients.all_stats = saved.get(job);
  }
  NORMA_DEVICE void arrived() const {
    span.template look_ahead<X>(job.x);
    span.template look_ahead<Y>(job.dy);
  }

  NORMA_DEVICE Part reduce() {
    Part sums{0, 0};
    run.each_pack(span, [&](int at, unsigned valid) {
      const Terms<A, V> terms = terms_at(at).only(valid);
      each_element<V>([&](int e) {
        sums = {sums.first + terms.dy[e], fma(terms.dy[e], terms.normal[e], sums.second)};
      });
    });
    if (!plan.group_weight) {
      const bool writes = run.crew.rank() == 0 && run.segment < plan.segments && this->is_present();
      const int64_t partial = run.row * plan.segments * plan.pieces + run.index;
      sums = weigh<K::kCentred>(launch, sum_over<K>(run.crew, sums), coefficients.weight(0), partial, writes);
      if (!writes) sums = {0, 0};
    }
    return sum_over<K>(team, sums);
  }

  NORMA_DEVICE void apply(Part sums) const {
    Pair<A> projection = projection_;
    if (this->is(Phase::both)) {
      const bool writes = this->leads() && this->item.slice == 0;
      if (plan.group_weight) sums = weigh<K::kCentred>(launch, sums, coefficients.weight(0), run.row, writes);
      projection = coefficients.all_stats.projection(sums, job);
    }
    if (job.dx == nullptr) return;
    X* const dx = span.template start_in<X>(job.dx);
    run.each_pack(span, [&](int at, unsigned valid) {
      const auto of_element = [&](int) { return projection; };
      store_input_grad<K>(span, job, dx, at,
                          input_grad_of<K>(terms_at(at), coefficients, of_element, this->padded(at), job), valid);
    });
  }

  NORMA_DEVICE void flush() const {
    if (job.dx != nullptr) span.template flush<X>(job.dx);
  }

 private:
  NORMA_DEVICE Terms<A, V> terms_at(int at) const {
    return terms_of<K>(span.template staged<A, X>(0, at), span.template staged<A, Y>(1, at), coefficients,
                       this->padded(at), job);
  }

  Pair<A> projection_{};  // in a second pass
};

template <class K>
__global__ void __launch_bounds__(kResidentThreads<K>, 1)
    backward_rows(const __grid_constant__ NormLaunch<NormBackward, RowPlan> launch) {
  run_rows<K, RowBackward<K>>(launch);
}

}  // namespace norma::gpu
