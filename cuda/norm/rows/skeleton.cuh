// What the row kernels with short-lived blocks share. A block stages its elements, reduces them, writes its
// results and ends, so the GPU balances the work, and other blocks' loads overlap this one's arithmetic.
#pragma once

#include "cuda/norm/parameters.cuh"
#include "cuda/norm/rows/warp_tile.cuh"
#include "cuda/norm/slices.cuh"

namespace norma::gpu {

/// One attempt at one slice. K is a Variant.
template <class K, class Job>
class RowWorker {
 public:
  using A = typename K::A;
  static constexpr int V = K::kPack;

  NORMA_DEVICE RowWorker(const NormLaunch<Job, RowPlan>& launch, ThreadGroup& team, Item item)
      : launch(launch),
        job(launch.job),
        plan(launch.plan),
        team(team),
        item(item),
        run(plan, team, item),
        span(run.span(plan)) {}

  NORMA_DEVICE bool is(Phase phase) const { return launch.template is<K>(phase); }
  NORMA_DEVICE bool is_present() const { return run.row < plan.sweep; }
  NORMA_DEVICE bool leads() const { return team.rank() == 0 && is_present(); }
  NORMA_DEVICE Seat seat() const { return {run.row, 1, 0, leads()}; }  // a slice's block has one team

  NORMA_DEVICE void locate_channel() {
    if (!job.weight && !job.bias) return;
    const int64_t group = job.groups == 1 ? 0 : run.row % job.groups;
    channel_ = group * job.channels + min(int64_t{run.segment}, plan.segments - 1);
  }

  /// Loads the parameters and the mask of a run that is within one channel.
  NORMA_DEVICE void enter_channel() {
    if (K::kGated && job.padding != nullptr) survey_mask();
    const Pair<A> parameters = parameters_at<typename K::X, K::kCentred>(job, channel_);
    coefficients.weights = make_pack<V>([&](int) { return parameters.first; });
    coefficients.biases = make_pack<V>([&](int) { return parameters.second; });
  }

  NORMA_DEVICE unsigned padded(int at) const {
    if (!K::kGated) return 0;
    if (padding_ == nullptr) return is_all_padding_ ? kAll<V> : 0;
    return padding_word(at) >> (bit_of(at) & 7) & kAll<V>;
  }

  const NormLaunch<Job, RowPlan>& launch;
  const Job& job;
  const RowPlan& plan;
  ThreadGroup& team;
  Item item;
  Run<K> run;
  Span<K> span;
  RowCoefficients<K, V> coefficients;
  int padded_count = 0;  // of this thread's elements

 private:
  NORMA_DEVICE int bit_of(int at) const { return at + static_cast<int>(run.origin & 7); }
  NORMA_DEVICE unsigned padding_word(int at) const { return padding_[bit_of(at) >> 3]; }

  /// Counts the padding, with several loads in flight. Most warps have none or nothing else, and need not look again.
  NORMA_DEVICE void survey_mask() {
    constexpr int kBatch = 8;
    padding_ = launch.padding_bits + run.row / job.groups * padding_pitch(job) + (run.origin >> 3) + 1;
    const int end = min(run.end, span.last), stride = run.crew.size() * V;
    unsigned some = 0, others = 0;
    padded_count = 0;
#pragma unroll 1
    for (int first = (run.begin & -V) + run.crew.rank() * V; first < end && run.begin < end; first += kBatch * stride) {
      const auto words =
          make_pack<kBatch>([&](int i) { return padding_word(first + i * stride < end ? first + i * stride : first); });
      each_element<kBatch>([&](int i) {
        const int at = first + i * stride;
        const unsigned valid = span.is_ragged() ? valid_in<V>(at, run.begin, end) : (at < end ? kAll<V> : 0);
        const unsigned bits = words[i] >> (bit_of(first) + i * stride & 7);
        padded_count += __popc(bits & valid);
        some |= bits & valid;
        others |= ~bits & valid;
      });
    }
    is_all_padding_ = __any_sync(kWholeWarp, some != 0);
    if (!is_all_padding_ || !__any_sync(kWholeWarp, others != 0)) padding_ = nullptr;
  }

  int64_t channel_ = 0;
  bool is_all_padding_ = false;  // if there is no `padding_` to look at
  const std::uint16_t* padding_ = nullptr;
};

template <class K, class Worker, class Job>
NORMA_DEVICE void run_rows(const NormLaunch<Job, RowPlan>& launch) {
  ThreadGroup team(K::kScalar ? 1 : launch.plan.team, shared_memory());
  Turns<K, NormLaunch<Job, RowPlan>> turns(launch);
  turns.run([&](Item item) {
    Worker worker(launch, team, item);
    worker.locate();
    launch.start([&] { worker.fetch(); });
    commit_copies();
#pragma unroll 1
    for (int step = 0; step < launch.plan.warp_steps; ++step) {
      if (step > 0) {
        worker.run.advance(launch.plan);
        worker.locate();
      }
      worker.enter();
      if (step == 0) {
        wait_for_copies(0);
        __syncwarp();
        worker.arrived();
      }
      typename Worker::Part part = {};
      if (!worker.is(Phase::apply)) {
        part = worker.reduce();
        if (!turns.complete(worker.seat(), ThreadGroup(32), part)) return false;
      }
      worker.apply(part);
    }
    worker.flush();
    return true;
  });
}

// A bound on a kernel's threads is at most 1024, and may be more than it is launched with.
template <class K, bool PerElement = false>
inline constexpr int kResidentThreads = resident_row_threads(sizeof(typename K::X),
                                                             PerElement&& K::kCentred && !K::kAligned && !K::kScalar);

}  // namespace norma::gpu
