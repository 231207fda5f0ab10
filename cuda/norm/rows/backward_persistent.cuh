// The backward pass of rows with a weight for each element. A thread keeps the same columns for many rows, and
// their parameters and gradients in registers. The rows stream through shared memory, some stages ahead.
#pragma once

#include "cuda/norm/parameter_grads.cuh"
#include "cuda/norm/rows/warp_tile.cuh"
#include "cuda/norm/slices.cuh"

namespace norma::gpu {

template <class K>
class BackwardLoop {
  using X = typename K::X;
  using Y = typename K::Y;
  using A = typename K::A;
  static constexpr int V = K::kPack;
  static constexpr int kPacks = packs_in_registers(sizeof(X), K::kCentred, K::kGated, K::kFromOutput);
  using Columns = Pack<A, V>[kPacks];

 public:
  NORMA_DEVICE BackwardLoop(const NormLaunch<NormBackward, RowPlan>& launch, ThreadGroup& team, Item item)
      : launch_(launch),
        job_(launch.job),
        plan_(launch.plan),
        team_(team),
        item_(item),
        run_(plan_, team, item),
        span_(run_.span(plan_)) {
    each_element<kPacks>([&](int pack) {
      if (run_.row < plan_.sweep) valid_ |= valid_in<V>(offset_of(pack), run_.begin, run_.end) << (V * pack);
    });
    own_steps_ = run_.row < plan_.sweep ? steps_from(run_.row) : 0;
  }

  NORMA_DEVICE void run() {
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int step = 0; step < plan_.stages; ++step) {
      fetch(step, step);
      if (step == 0) load_columns();  // not behind all the stages, or the first row would wait for the last
    }

    const int steps = steps_from(run_.first_row);
    const auto after = [&](int stage) { return stage + 1 == plan_.stages ? 0 : stage + 1; };
    int stage = 0;
#pragma unroll 1
    for (int step = -lag(); step < steps; ++step) {
      Pair<A> sums{0, 0};
      if (step + lag() < steps) {
        wait_for_copies(plan_.stages - 1 - lag());
        __syncwarp();
        const int ahead = step + lag();
        if (!is(Phase::apply)) {
          sums = reduce(ahead, lag() > 0 && step >= 0 ? after(stage) : stage);
          if (is_sliced()) send<K>(launch_, seat(ahead), item_.slice, sums);
        }
      }
      if (step < 0) continue;
      if (is_sliced() && is(Phase::both)) receive<K>(launch_, seat(step), ThreadGroup(32), 0, sums);
      if (!is(Phase::reduce) && job_.dx != nullptr) apply(step, stage, sums);
      __syncwarp();
      fetch(step + plan_.stages, stage);
      stage = after(stage);
    }
    if (is(Phase::apply)) return;
    if (launch_.dweight) write_partials(dweights_, launch_.dweight);
    if (K::kCentred && launch_.dbias) write_partials(dbiases_, launch_.dbias);
  }

 private:
  NORMA_DEVICE bool is(Phase phase) const { return launch_.template is<K>(phase); }
  NORMA_DEVICE bool is_sliced() const { return launch_.template is_sliced<K>(); }
  NORMA_DEVICE int lag() const { return K::kPlain ? 0 : plan_.lag; }
  NORMA_DEVICE int steps_from(int64_t row) const {
    return plan_.steps - (row + (plan_.steps - 1) * plan_.sweep < job_.rows() ? 0 : 1);
  }
  NORMA_DEVICE int64_t row_at(int step) const { return run_.row + step * plan_.sweep; }
  NORMA_DEVICE Seat seat(int step) const { return {row_at(step), 1, 0, threadIdx.x == 0}; }
  NORMA_DEVICE int offset_of(int pack) const {
    return (run_.begin & -V) + (run_.crew.rank() + pack * run_.crew.size()) * V;
  }

  NORMA_DEVICE Span<K> span_at(int step, int stage) const {
    Span<K> span = span_;
    span.base += step * (plan_.sweep * plan_.width);
    span.stage += stage * plan_.stage_bytes;
    if (step + 1 >= plan_.steps)
      span.last = static_cast<int>(max(min(plan_.elements - span.base, int64_t{span.last}), int64_t{0}));
    return span;
  }

  /// Calls body(pack, valid) with a pack number that is known at compile time, as values in registers need.
  template <class Body>
  NORMA_DEVICE void each_pack(bool present, Body body) const {
    const unsigned all = present ? valid_ : 0;
    each_element<kPacks>([&](int pack) {
      const unsigned valid = all >> (V * pack) & kAll<V>;
      if (valid != 0) body(pack, K::kAligned ? kAll<V> : valid);
    });
  }

  /// A row's statistics arrive with the row, at the end of its stage.
  NORMA_DEVICE A* staged_stats(const Span<K>& span) const {
    return reinterpret_cast<A*>(span.stage + plan_.stage_bytes) - 4 * (1 + (team_.index() & (plan_.warp_teams - 1)));
  }

  NORMA_DEVICE void fetch(int step, int stage) const {
    const Span<K> span = span_at(step, stage);
    if (step < plan_.steps) fetch_for_backward<K>(span, job_);
    if (step < own_steps_ && run_.crew.rank() == 0) {
      constexpr int kFields = StatsOf<K>::kUnmaskedFields;
      const A* stats = static_cast<const A*>(job_.stats) + row_at(step) * kFields;
      each_element<kFields>(
          [&](int i) { start_copy<A, 1>(staged_stats(span) + i, stats + i, K::kAligned || plan_.async_copies); });
    }
    commit_copies();
  }

  NORMA_DEVICE void load_columns() {
    constexpr bool kWithBias = K::kCentred && (K::kGated || K::kFromOutput);
    const int64_t first = run_.first_parameter(job_, plan_);
    with_parameter_type<X>(job_, [&](auto type) {
      RawParameters<decltype(type), V> raw[kPacks];
      each_pack(true, [&](int pack, unsigned valid) {
        raw[pack].start_at(job_, first);
        raw[pack].template load<kWithBias>(job_, offset_of(pack), span_.has_aligned_parameters(), valid);
      });
      each_element<kPacks>([&](int pack) { raw[pack].widen_into(weights_[pack], biases_[pack]); });
    });
    each_element<kPacks>(
        [&](int pack) { each_element<V>([&](int e) { weights_[pack][e] += A(job_.weight_offset); }); });
    if constexpr (K::kFromOutput) each_pack(true, [&](int pack, unsigned valid) { invert_weights(pack, valid); });
  }

  NORMA_DEVICE void invert_weights(int pack, unsigned valid) {
    int zero = -1;
    each_element<V>([&](int e) {
      inverse_weights_[pack][e] = reciprocal(weights_[pack][e]);
      if (weights_[pack][e] == 0 && (valid >> e & 1) != 0) zero = e;
    });
    if (zero >= 0) note_fault(launch_.fault, Fault::Kind::zero_weight, run_.origin + offset_of(pack) + zero, 0);
  }

  NORMA_DEVICE RowCoefficients<K, V> coefficients(const StatsOf<K>& stats, int pack) const {
    return {stats, weights_[pack], biases_[pack], inverse_weights_[pack]};
  }
  NORMA_DEVICE Terms<A, V> terms_at(const Span<K>& span, const StatsOf<K>& stats, int pack) const {
    return terms_of<K>(span.template staged<A, typename K::Saved>(0, offset_of(pack)),
                       span.template staged<A, Y>(1, offset_of(pack)), coefficients(stats, pack), 0, job_);
  }

  /// Adds a row to the parameters' gradients, and returns Σg and Σg·x̂.
  NORMA_DEVICE Pair<A> reduce(int step, int stage) {
    const Span<K> span = span_at(step, stage);
    const auto stats = StatsOf<K>::load(staged_stats(span), 0, job_);
    Pair<A> sums{0, 0};
    each_pack(step < own_steps_, [&](int pack, unsigned valid) {
      const Terms<A, V> terms = terms_at(span, stats, pack).only(valid);
      each_element<V>([&](int e) {
        dweights_[pack][e] = fma(terms.dy[e], terms.normal[e], dweights_[pack][e]);
        if constexpr (K::kCentred) dbiases_[pack][e] += terms.dy[e];
        const A g = rounded_product(terms.dy[e], weights_[pack][e]);
        sums = {sums.first + g, fma(g, terms.normal[e], sums.second)};
      });
    });
    return sum_over<K>(team_, sums);
  }

  NORMA_DEVICE void apply(int step, int stage, Pair<A> sums) const {
    const Span<K> span = span_at(step, stage);
    const auto stats = StatsOf<K>::load(staged_stats(span), 0, job_);
    Pair<A> projection = stats.projection(sums, job_);
    if (is(Phase::apply) && step < own_steps_) {
      projection = static_cast<const Pair<A>*>(launch_.projections)[row_at(step)];
    }
    X* const start = span.template start_in<X>(job_.dx);
    each_pack(step < own_steps_, [&](int pack, unsigned valid) {
      const auto of_element = [&](int) { return projection; };
      const auto dx = input_grad_of<K>(terms_at(span, stats, pack), coefficients(stats, pack), of_element, 0, job_);
      store_input_grad<K>(span, job_, start, offset_of(pack), dx, valid);
    });
    span.template flush<X>(job_.dx);
  }

  /// The sums go through the idle stages as [team, column], so that neighbouring threads write neighbouring columns.
  NORMA_DEVICE void write_partials(const Columns& sums, Array partials) const {
    const int64_t slice = int64_t{plan_.team / plan_.crew} * plan_.piece;
    const int64_t cut = item_.slice * slice - (run_.first_row * plan_.width & (V - 1));
    const int64_t from = !is_sliced() ? 0 : max(cut, int64_t{0});
    const auto length = static_cast<int>(!is_sliced() ? plan_.width : min(cut + slice, plan_.width) - from);
    const auto teams = static_cast<int>(min(plan_.sweep - run_.first_row, int64_t{plan_.teams}));
    A* all = reinterpret_cast<A*>(shared_memory() + plan_.staging_offset);
    __syncthreads();
    each_pack(true, [&](int pack, unsigned valid) {
      A* own = all + team_.index() * length + static_cast<int>(run_.origin - from) + offset_of(pack);
      if (!span_.is_ragged()) {
        *reinterpret_cast<Pack<A, V>*>(own) = sums[pack];
        return;
      }
      each_element<V>([&](int e) {
        if ((valid >> e & 1) != 0) own[e] = sums[pack][e];
      });
    });
    __syncthreads();
    const int64_t first = (plan_.folds ? item_.bundle : run_.first_row) * plan_.width + from;
    const int count = plan_.folds ? length : teams * length;
    const int depth = plan_.folds ? teams : 1;
    if (K::kAligned && plan_.sums.rows > 1) {
      fold<16 / sizeof(A)>(all, count, depth, partials.as<A>() + first);
    } else {
      with_float_type(partials.dtype,
                      [&](auto type) { fold<1>(all, count, depth, partials.as<decltype(type)>() + first); });
    }
  }

  /// Adds up `depth` rows of `count` values.
  template <int Width, class T>
  NORMA_DEVICE static void fold(const A* rows, int count, int depth, T* out) {
#pragma unroll 1
    for (int at = threadIdx.x * Width; at < count; at += blockDim.x * Width) {
      Pack<A, Width> total = load_raw<A, Width>(rows + at);
#pragma unroll 2
      for (int row = 1; row < depth; ++row) {
        const Pack<A, Width> next = load_raw<A, Width>(rows + row * count + at);
        each_element<Width>([&](int e) { total[e] += next[e]; });
      }
      store_pack(out + at, total);
    }
  }

  const NormLaunch<NormBackward, RowPlan>& launch_;
  const NormBackward& job_;
  const RowPlan& plan_;
  ThreadGroup& team_;
  Item item_;
  Run<K> run_;
  Span<K> span_;
  unsigned valid_ = 0;  // a bit for each element
  int own_steps_;
  Columns weights_, biases_, inverse_weights_, dweights_ = {},
                                               dbiases_ = {};  // those that a kernel does not use cost nothing
};

template <class K>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_loop(const __grid_constant__ NormLaunch<NormBackward, RowPlan> launch) {
  ThreadGroup team(launch.plan.team, shared_memory());
  const auto items = static_cast<unsigned>(launch.plan.bundles * launch.plan.slices);
  if constexpr (!K::kGated) {
    if (blockIdx.x >= items) {
      if (launch.job.dweight || launch.job.dbias) sum_columns<K>(launch.plan.sums, blockIdx.x - items, launch.job);
      return;
    }
  }
  for (unsigned turn = blockIdx.x; turn < items; turn += gridDim.x) {
    BackwardLoop<K>(launch, team, launch.template item<K>(turn)).run();
    if (K::kPlain) return;
    __syncthreads();
  }
}

}  // namespace norma::gpu
