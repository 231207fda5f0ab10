#pragma once

#include "cuda/norm/parameters.cuh"
#include "cuda/norm/rows/skeleton.cuh"

namespace norma::gpu {

/// P is the type of the parameters if there is one for each element, and else void.
template <class K, class P>
class RowForward : public RowWorker<K, NormForward> {
  using Base = RowWorker<K, NormForward>;
  using X = typename K::X;
  using Y = typename K::Y;
  using A = typename K::A;
  static constexpr bool kPerElement = !std::is_void_v<P>;

 public:
  using Base::Base;
  using Base::coefficients, Base::job, Base::launch, Base::plan, Base::run, Base::span, Base::team, Base::V;
  using Part = Moments<A>;

  NORMA_DEVICE void fetch() const {
    span.template fetch<X>(job.x, 0);
    if (!K::kGated && job.residual != nullptr) span.template fetch<X>(job.residual, 1);
  }

  NORMA_DEVICE void locate() {
    if constexpr (kPerElement) {
      parameters_.start_at(job, run.first_parameter(job, plan));
    } else {
      this->locate_channel();
    }
  }

  NORMA_DEVICE void enter() {
    RawStats<A, K::kCentred> saved;
    if (this->is(Phase::apply) && this->is_present()) saved.load(job.stats, run.row, job);
    if constexpr (kPerElement) {
      if (!this->is(Phase::reduce) && is_direct()) request(((run.begin + V - 1) & -V) + run.crew.rank() * V);
    } else {
      this->enter_channel();
    }
    if (this->is(Phase::apply)) coefficients.all_stats = saved.get(job);
  }

  /// With a residual, the rounded sum takes x's place in shared memory.
  NORMA_DEVICE void arrived() const {
    if (!kPerElement) span.template look_ahead<X>(job.x);
    if (K::kGated || job.residual == nullptr) return;
    constexpr int kVector = K::kVector;
    span.each_pack([&](int at, unsigned valid) {
      const auto x = span.template staged<A, X, kVector>(0, at);
      const auto residual = span.template staged<A, X, kVector>(1, at);
      const auto sum = narrow<X>(make_pack<kVector>([&](int e) { return x[e] + residual[e]; }));
      store_raw<X, kVector, Space::shared>(span.template area<X>(0) + at, sum);
      store_raw<X, kVector>(static_cast<X*>(job.sum) + span.base + at, sum, valid);
    });
    __syncwarp();
  }

  NORMA_DEVICE Part reduce() { return compute_moments<A, K::kCentred>(*this, job); }

  NORMA_DEVICE void apply(const Part& moments) {
    if (this->is(Phase::both)) {
      coefficients.all_stats = StatsOf<K>::of(moments, job);
      if (this->leads() && this->item.slice == 0) coefficients.all_stats.save(job.stats, run.row, job);
    }
    Y* const y = span.template start_in<Y>(job.y);
    const auto write = [&](int at, unsigned valid, bool direct) {
      if constexpr (kPerElement) take_parameters(at, valid, direct);
      span.store(y, at, output_of<K>(span.template staged<A, X>(0, at), coefficients, padded(at), job), valid, direct);
    };
    const auto write_any = [&](int at, unsigned valid) { write(at, valid, false); };
    if constexpr (K::kScalar) {
      run.each_pack(span, write_any);
    } else {
      if (is_direct()) {
        run.each_whole(span, false, [&](int at, unsigned valid) { write(at, valid, true); });
      } else {
        run.each_whole(span, true, write_any);
      }
      run.each_edge(span, write_any);
    }
  }

  NORMA_DEVICE void flush() const { span.template flush<Y>(job.y); }

  // The team's slice as a source for compute_moments(). The first guess of the mean is zero.
  NORMA_DEVICE Pair<A> total(A /*scale*/) const {
    if (!launch.template is_sliced<K>() && !is_masked()) return {0, job.template as<A>().width};
    int count = run.crew.rank() == 0 ? max(min(run.end, span.last) - run.begin, 0) : 0;
    if (is_masked()) count -= this->padded_count;
    return {0, team.sum(A(count))};
  }

  NORMA_DEVICE Pair<A> deviations(A scale, A centre) const {
    Pair<A> sums{0, 0};
    run.each_pack(span, [&](int at, unsigned valid) {
      auto d = span.template staged<A, X>(0, at);
      each_element<V>([&](int e) { d[e] = K::kCentred ? fma(d[e], scale, -centre) : d[e] * scale; });
      clear(d, (valid ^ kAll<V>) | padded(at));
      each_element<V>([&](int e) { sums = {sums.first + d[e], fma(d[e], d[e], sums.second)}; });
    });
    return sum_over<K>(team, sums);
  }

  NORMA_DEVICE bool any(bool flag) const { return team.any(flag); }

 private:
  NORMA_DEVICE bool is_masked() const { return K::kGated && !kPerElement && job.padding != nullptr; }
  NORMA_DEVICE unsigned padded(int at) const { return kPerElement ? 0 : Base::padded(at); }

  /// Whole packs come in order, with aligned parameters, and go straight to memory.
  NORMA_DEVICE bool is_direct() const { return !span.gathers() && (!kPerElement || span.has_aligned_parameters()); }

  NORMA_DEVICE void request(int at) {
    if (at + V <= run.end) parameters_.template load<K::kCentred>(job, at);
  }

  /// The parameters of a direct pack are loaded while the thread works on the one before.
  NORMA_DEVICE void take_parameters(int at, unsigned valid, bool direct) {
    if (!direct) parameters_.template load<K::kCentred>(job, at, span.has_aligned_parameters(), valid);
    parameters_.widen_into(coefficients.weights, coefficients.biases);
    if (!K::kCentred) each_element<V>([&](int e) { coefficients.weights[e] += A(job.weight_offset); });
    if (direct) request(at + run.crew.size() * V);
  }

  RawParameters<std::conditional_t<kPerElement, P, X>, V> parameters_;
};

template <class K, class P>
__global__ void __launch_bounds__(kResidentThreads<K, !std::is_void_v<P>>, 1)
    forward_rows(const __grid_constant__ NormLaunch<NormForward, RowPlan> launch) {
  run_rows<K, RowForward<K, P>>(launch);
}

}  // namespace norma::gpu
