// What the row kernels with short-lived blocks share. A block stages its elements, reduces them, writes its
// results and ends, so the GPU balances the work, and other blocks' loads overlap this one's arithmetic.
#pragma once

#include "cuda/norm/exchange.cuh"
#include "cuda/norm/parameters.cuh"
#include "cuda/norm/rows/warp_tile.cuh"

namespace norma::gpu {

/// What a thread knows of its place, in one attempt at one slice.
template <class Config, class Job>
class RowWorker {
 public:
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kPack;

  NORMA_DEVICE RowWorker(const NormParams<Job, RowPlan>& params, ThreadGroup& row_threads, BlockTask task)
      : params(params),
        job(params.job),
        plan(params.plan),
        row_threads(row_threads),
        task(task),
        chunk(plan, row_threads, task),
        tile(chunk.tile(plan)) {}

  NORMA_DEVICE bool is(Phase phase) const { return params.template is<Config>(phase); }
  NORMA_DEVICE bool is_present() const { return chunk.row < plan.tiling.rows; }
  NORMA_DEVICE bool leads() const { return row_threads.rank() == 0 && is_present(); }

  /// Starts the copy of an input, if there is one. The lanes of a strided row's chunks copy those.
  template <class T>
  NORMA_DEVICE void start_loads(int input) const {
    const RowTensor& tensor = params.tensors.inputs[input];
    if (!tensor) return;
    if (Config::kScalar || Config::kMaskOrSilu || !tensor.strided)
      return tile.template start_loads<T>(tensor.data, input);
    Chunk<Config> next = chunk;
#pragma unroll 1
    for (int step = 0; step < plan.tiling.warp_steps; ++step, next.advance(plan)) {
      const T* source = tensor.strided_row<T>(next.row) + next.origin;
      next.each_whole(tile, false, [&](int at, unsigned /*valid*/) {
        start_copy<T, Config::kVector>(tile.template area<T>(input) + at, source + at, plan.async_copies);
      });
    }
  }

  NORMA_DEVICE void find_channel() {
    if (!job.weight && !job.bias) return;
    const int64_t group = job.groups == 1 ? 0 : chunk.row % job.groups;
    channel_ = group * job.channels + min(int64_t{chunk.segment}, plan.tiling.segments - 1);
  }

  /// Loads the parameters and the mask of a chunk that is within one channel.
  NORMA_DEVICE void load_channel() {
    if (Config::kMaskOrSilu && job.padding != nullptr) scan_mask();
    const Affine<Acc> parameters = parameters_at<typename Config::In, Config::kCentred>(job, channel_);
    coefficients.weights = make_pack<V>([&](int) { return parameters.weight; });
    coefficients.biases = make_pack<V>([&](int) { return parameters.bias; });
  }

  NORMA_DEVICE unsigned padded(int at) const {
    if (!Config::kMaskOrSilu) return 0;
    if (padding_ == nullptr) return is_all_padding_ ? kAll<V> : 0;
    return padding_word(at) >> (bit_of(at) & 7) & kAll<V>;
  }

  const NormParams<Job, RowPlan>& params;
  const Job& job;
  const RowPlan& plan;
  ThreadGroup& row_threads;
  BlockTask task;
  Chunk<Config> chunk;
  WarpTile<Config> tile;
  RowCoefficients<Config, V> coefficients;
  int padded_count = 0;  // of this thread's elements

 private:
  NORMA_DEVICE int bit_of(int at) const { return at + static_cast<int>(chunk.origin & 7); }
  NORMA_DEVICE unsigned padding_word(int at) const { return padding_[bit_of(at) >> 3]; }

  /// Counts the padding, with several loads in flight. Most warps have none or nothing else, and need not look again.
  NORMA_DEVICE void scan_mask() {
    constexpr int kBatch = 8;
    padding_ = params.padding_bits + chunk.row / job.groups * padding_pitch(job) + (chunk.origin >> 3) + 1;
    const int end = min(chunk.end, tile.last), stride = chunk.lanes.size() * V;
    unsigned some = 0, others = 0;
    padded_count = 0;
#pragma unroll 1
    for (int first = (chunk.begin & -V) + chunk.lanes.rank() * V; first < end && chunk.begin < end;
         first += kBatch * stride) {
      const auto words =
          make_pack<kBatch>([&](int i) { return padding_word(first + i * stride < end ? first + i * stride : first); });
      each_element<kBatch>([&](int i) {
        const int at = first + i * stride;
        const unsigned valid = tile.is_unaligned() ? valid_in<V>(at, chunk.begin, end) : (at < end ? kAll<V> : 0);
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

/// The body of a row kernel. The Worker has these parts:
///   find_parameters()  works out the addresses of a row's parameters
///   start_loads()      starts the copies of the warp tile to shared memory
///   load_parameters()  reads a row's parameters and saved statistics, while those copies are in flight
///   after_loads()      runs once, when the copies have arrived
///   reduce()           returns the sums over the block's slice of the row
///   apply(sums)        writes the results, from the sums over the whole row
///   store_staged()     writes the results that were collected in shared memory
template <class Config, class Worker, class Job>
NORMA_DEVICE void run_short_lived(const NormParams<Job, RowPlan>& params) {
  ThreadGroup row_threads(Config::kScalar ? 1 : params.plan.tiling.threads_per_row, shared_memory());
  SliceExchange<Config, NormParams<Job, RowPlan>> exchange(params, shared_memory() + kThreadGroupSharedBytes);
  exchange.run([&](BlockTask task) {
    Worker worker(params, row_threads, task);
    worker.find_parameters();
    params.start([&] { worker.start_loads(); });
    commit_copies();
    const int steps = Config::kSliced ? 1 : params.plan.tiling.warp_steps;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (step > 0) {
        worker.chunk.advance(params.plan);
        worker.find_parameters();
      }
      worker.load_parameters();
      if (step == 0) {
        wait_for_all_copies();
        __syncwarp();
        worker.after_loads();
      }
      typename Worker::Partial partial = {};
      if (!worker.is(Phase::apply)) {
        partial = worker.reduce();
        if (!exchange.complete({worker.chunk.row}, ThreadGroup(kWarpSize), partial)) return false;
      }
      worker.apply(partial);
    }
    worker.store_staged();
    return true;
  });
}

// A bound on a kernel's threads is at most 1024, and may be more than it is launched with.
template <class Config, bool Heavy>
inline constexpr int kResidentThreads = resident_row_threads(sizeof(typename Config::In), Heavy || Config::kMaskOrSilu);

}  // namespace norma::gpu
