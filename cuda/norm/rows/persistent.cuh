// The loop of a persistent row kernel. A thread keeps the same columns for many rows, with their parameters in
// registers, and the rows come through the block's ring some steps ahead.
#pragma once

#include "cuda/norm/parameters.cuh"
#include "cuda/norm/rows/lagged_exchange.cuh"
#include "cuda/norm/rows/steps.cuh"
#include "cuda/norm/rows/warp_tile.cuh"
#include "cuda/primitives/ring.cuh"

namespace norma::gpu {

/// What lasts from one task of a block to its next.
struct Pipeline {
  Ring ring;
  Pacer pacer;  // of plain rows; the other forms are bound by instructions, or held together by their exchange
  RingCursor start = {};
};

/// A thread's place in a task, and its way to the ring and to memory.
///
/// Its packs are aligned in memory. All of its rows start at the same place in a pack, so it keeps the same columns.
template <class Config>
class PersistentWorker {
 public:
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kVector;
  static constexpr int kPacks =
      packs_in_registers({sizeof(In), Config::kCentred, Config::kMaskOrSilu, Config::kFromOutput, Config::kStep});
  using Values = Pack<Acc, V>;
  using Columns = Values[kPacks];

  /// The rows of one step.
  struct Tile {
    char* stage;
    int step;
    int64_t first_row;
    int rows;
  };

  NORMA_DEVICE PersistentWorker(const NormParams<NormBackward, RowPlan>& params, ThreadGroup& row_threads,
                                BlockTask task)
      : params(params),
        job(params.job),
        plan(params.plan),
        tensors(params.tensors),
        row_threads(row_threads),
        task(task) {
    const Persistent& rows = plan.persistent;
    run = rows.runs == 1 ? 0 : task.group_batch / rows.batches_per_run;
    batch = task.group_batch - run * rows.batches_per_run;
    const int64_t within_run = int64_t{batch} * plan.tiling.rows_per_block;
    first_row = run * rows.run_length + within_run;
    block_rows = static_cast<int>(min(rows.row_stride - within_run, int64_t{plan.tiling.rows_per_block}));
    const int64_t left = rows.run_length - within_run - (rows.steps - 1) * rows.row_stride;
    steps = left > 0 ? rows.steps : rows.steps - 1;
    last_rows_ = left > 0 ? static_cast<int>(min(left, int64_t{block_rows})) : block_rows;

    slice_start = Config::kSingleBlock ? 0 : int64_t{task.slice} * rows.slice_size;
    length = static_cast<int>(min(plan.tiling.width - slice_start, int64_t{rows.slice_size}));
    const int lane = row_threads.rank() & (lanes() - 1);
    const int chunk_start = row_threads.rank() / kWarpSize * plan.tiling.chunk_size;
    const int overhang = head<In>(tile_at(0)) + row_threads.index() * length & (Config::kAligned ? 0 : V - 1);
    const int chunk_end =
        Config::kStep == Step::rotary ? length : min(length, chunk_start + plan.tiling.chunk_size - overhang);
    column_ = chunk_start + lane * V - overhang;
    if (row_threads.index() >= block_rows || (Config::kStep == Step::rotary && 2 * column_ >= length)) return;
    each_element<kPacks>([&](int pack) { valid_ |= valid_in<V>(column_of(pack), 0, chunk_end) << (V * pack); });
  }

  NORMA_DEVICE bool is(Phase phase) const { return params.template is<Config>(phase); }
  NORMA_DEVICE bool is_sliced() const { return params.template is_sliced<Config>(); }
  NORMA_DEVICE bool stages_output() const { return !Config::kAligned && plan.tiling.stages_output; }
  NORMA_DEVICE Tile tile_at(int step, char* stage = nullptr) const {
    return {stage, step, first_row + step * plan.persistent.row_stride, step + 1 < steps ? block_rows : last_rows_};
  }
  NORMA_DEVICE bool is_present(const Tile& tile) const { return row_threads.index() < tile.rows; }
  NORMA_DEVICE int64_t row_in(const Tile& tile) const { return tile.first_row + row_threads.index(); }
  /// Of the first element of a pack, which may lie before the slice. A rotation pairs the two halves of a row.
  NORMA_DEVICE int column_of(int pack) const {
    return column_ + pack * (Config::kStep == Step::rotary ? length / 2 : lanes() * V);
  }

  /// Calls body(pack, valid) with a pack number that is known at compile time, as values in registers need.
  template <class Body>
  NORMA_DEVICE void each_pack(bool present, Body body) const {
    const unsigned all = present ? valid_ : 0;
    each_element<kPacks>([&](int pack) {
      const unsigned valid = all >> (V * pack) & kAll<V>;
      if (valid != 0) body(pack, Config::kAligned ? kAll<V> : valid);
    });
  }

  /// Starts the copies of a step's rows, in the warps that are producers.
  NORMA_DEVICE void fill(Ring& ring, RingCursor at, int step) const {
    const Persistent& persistent = plan.persistent;
    const unsigned thread = fresh_thread_index();
    const int warp = thread / kWarpSize, lane = thread % kWarpSize;
    if (warp >= persistent.ring.producers) return;
    const Tile tile = tile_at(step, ring.stage(at));
    if (persistent.strided) each_element<kInputs>([&](int input) { copy_strided(ring, tile, input); });
    const bool alone = persistent.ring.copies == Copies::bulk;  // then each input has a warp of its own
#pragma unroll 1
    for (int input = alone ? warp : 0; input < persistent.inputs; input += alone ? persistent.ring.producers : 1) {
      copy_contiguous(ring, at, tile, input, alone ? lane : thread);
    }
    // The last producers copy the rows' values, since the first ones have the bulk copies.
    const int threads = persistent.ring.producers * kWarpSize, rank = (threads - kWarpSize - warp * kWarpSize) + lane;
    Acc* const values = reinterpret_cast<Acc*>(tile.stage + persistent.values_offset);
#pragma unroll 1
    for (int i = rank; i < tile.rows * kStatFields; i += threads)
      ring.copy_own(values + i, static_cast<const Acc*>(job.stats) + tile.first_row * kStatFields + i);
    if (is(Phase::apply) && rank < 2)
      ring.copy_own(values + kStatFields + rank, static_cast<const Acc*>(params.dx_terms) + tile.first_row * 2 + rank);
    ring.commit(at);
  }

  /// Has L2 fetch the first tiles of x while the kernel before this one ends. That is safe even if that kernel writes
  /// x, because L2 is never out of date.
  NORMA_DEVICE void prefetch_saved() const {
    using Saved = typename Config::Saved;
    constexpr int kLine = kLineBytes / sizeof(Saved);
    if (tensors.inputs[kStagedX].strided) return;
#pragma unroll 1
    for (int step = 0; step < min(plan.persistent.prefetched_steps, steps); ++step) {
      const Tile tile = tile_at(step);
      const Saved* x = static_cast<const Saved*>(tensors.inputs[kStagedX].data) + start_of(tile);
#pragma unroll 1
      for (int at = threadIdx.x * kLine; at < tile.rows * length; at += blockDim.x * kLine) prefetch_line_to_l2(x + at);
    }
  }

  template <class T>
  NORMA_DEVICE Values staged(const Tile& tile, int input, int pack) const {
    const T* rows = reinterpret_cast<const T*>(tile.stage + input * plan.persistent.tensor_bytes);
    return load_pack<Acc, T, V>(rows + place<T>(tile) + column_of(pack));
  }
  NORMA_DEVICE StatsOf<Config> staged_stats(const Tile& tile) const {
    return StatsOf<Config>::load(staged_values(tile), 0, job);
  }
  NORMA_DEVICE DxTerms<Acc> staged_dx_terms(const Tile& tile) const {
    return {staged_values(tile)[kStatFields], staged_values(tile)[kStatFields + 1]};
  }

  /// Where the thread's first pack goes in an output.
  NORMA_DEVICE In* target(const Tile& tile, int output) const {
    return keep_in_register(tensors.outputs[output].template row<In>(row_in(tile), plan.tiling.width) + slice_start +
                            column_);
  }
  /// The results of short unaligned rows wait in shared memory for store_staged().
  NORMA_DEVICE void store(const Tile& tile, In* target, int pack, const Values& values, unsigned valid) const {
    if (!stages_output()) return store_pack(target + (column_of(pack) - column_), values, valid);
    store_raw<In, V, Space::shared>(results(tile) + place<In>(tile) + column_of(pack), narrow<In>(values), valid);
  }
  /// The whole block writes a step's dx in whole packs, after a barrier.
  NORMA_DEVICE void store_staged(int step) const {
    if (!stages_output() || !tensors.outputs[0]) return;
    const Tile tile = tile_at(step);
    const int begin = head<In>(tile), end = begin + tile.rows * length;
    In* const dx = static_cast<In*>(tensors.outputs[0].data) + start_of(tile) - begin;
    const auto write = [&](int at, unsigned valid) {
      store_raw<In, V>(dx + at, load_raw<In, V>(results(tile) + at), valid);
    };
    each_whole_pack<V>(begin, end, threadIdx.x, blockDim.x, false, write);
    each_edge_pack<V>(begin, end, threadIdx.x, blockDim.x, write);
  }

  template <bool WithBias>
  NORMA_DEVICE void load_parameters(Columns& weights, Columns& biases) const {
    const int64_t first = first_parameter();
    with_parameter_type<In>(job, [&](auto type) {
      RawParameters<decltype(type), V> raw[kPacks];
      each_pack(true, [&](int pack, unsigned valid) {
        raw[pack].start_at(job, first + column_of(pack));
        Config::kAligned ? raw[pack].template load<WithBias>(job) : raw[pack].template gather<WithBias>(job, valid);
      });
      each_element<kPacks>([&](int pack) { raw[pack].widen_into(weights[pack], biases[pack]); });
    });
    each_element<kPacks>(
        [&](int pack) { each_element<V>([&](int e) { weights[pack][e] += Acc(job.weight_offset); }); });
  }

  NORMA_DEVICE void load_branch_scales(Columns& scales) const {
    with_branch_scales<In>(tensors.branch_scale, [&]<class T>(const T* all) {
      each_pack(true, [&](int pack, unsigned /*valid*/) {
        scales[pack] = load_pack<Acc, T, V>(all + run * plan.tiling.width + column_of(pack));
      });
    });
  }

  /// The cosines and sines of a row are asked for a step before they are needed.
  NORMA_DEVICE void request_rotation(Rotation<Acc, V>& rotation, int step) const {
    if (step >= steps || !is_present(tile_at(step)) || valid_ == 0) return;
    const int64_t row = row_in(tile_at(step));
    rotation = Rotation<Acc, V>::load(tensors.cos.template strided_row<const Acc>(row) + column_,
                                      tensors.sin.template strided_row<const Acc>(row) + column_);
  }

  const NormParams<NormBackward, RowPlan>& params;
  const NormBackward& job;
  const RowPlan& plan;
  const RowTensors& tensors;
  ThreadGroup& row_threads;
  BlockTask task;
  unsigned run, batch;  // among the runs, and among the run's batches of rows
  int64_t first_row, slice_start;
  int block_rows, steps;
  int length;  // of the slice

 private:
  static constexpr int kStatFields = StatsOf<Config>::kUnmaskedFields;
  template <class T>
  static constexpr int kInPack = kPackBytes / sizeof(T);

  static constexpr int kInputs = Config::kStep == Step::scaled_add ? 4 : (Config::kStep == Step::rotary ? 2 : 3);

  NORMA_DEVICE static constexpr bool has_output_type(int input) {
    return input == kStagedDy || (input == kStagedX && Config::kFromOutput);
  }
  NORMA_DEVICE int64_t first_parameter() const {
    const int64_t set = job.groups == 1 ? run : (first_row + row_threads.index()) % job.groups;
    return set * plan.tiling.width + slice_start;
  }
  NORMA_DEVICE int lanes() const { return plan.tiling.lanes_per_chunk; }
  NORMA_DEVICE int64_t start_of(const Tile& tile) const { return tile.first_row * plan.tiling.width + slice_start; }
  /// A tile has the same alignment in shared memory as in its tensor, so this many elements come before it.
  template <class T>
  NORMA_DEVICE int head(const Tile& tile) const {
    if (Config::kAligned) return 0;
    // For In, that is the same in every step, which the compiler cannot know.
    return static_cast<int>(start_of(std::is_same_v<T, In> ? tile_at(0) : tile)) & (kInPack<T> - 1);
  }
  template <class T>
  NORMA_DEVICE int place(const Tile& tile) const {
    return head<T>(tile) + row_threads.index() * length;
  }
  /// A row's statistics follow the tiles of the stage, and in a second pass its DxTerms follow those.
  NORMA_DEVICE Acc* staged_values(const Tile& tile) const {
    return reinterpret_cast<Acc*>(tile.stage + plan.persistent.values_offset) + row_threads.index() * kStatFields;
  }
  /// Steps take turns with two areas, so that one barrier in each is enough.
  NORMA_DEVICE In* results(const Tile& tile) const {
    return reinterpret_cast<In*>(shared_memory() + plan.persistent.ring.end() +
                                 (tile.step & 1) * plan.persistent.tensor_bytes);
  }

  /// Each thread copies the packs that it will read.
  NORMA_DEVICE void copy_strided(Ring& ring, const Tile& tile, int input) const {
    const auto copy = [&]<class T>(T /*type*/) {
      const T* source =
          keep_in_register(tensors.inputs[input].template strided_row<const T>(row_in(tile)) + slice_start);
      T* target = reinterpret_cast<T*>(tile.stage + input * plan.persistent.tensor_bytes) + place<T>(tile);
      each_pack(is_present(tile), [&](int pack, unsigned /*valid*/) {
        ring.copy_own<T, V>(target + column_of(pack), source + column_of(pack));
      });
    };
    if (tensors.inputs[input].strided) has_output_type(input) ? copy(Out{}) : copy(In{});
  }

  /// `rank` is this thread's among those that copy the tile.
  NORMA_DEVICE void copy_contiguous(Ring& ring, RingCursor at, const Tile& tile, int input, int rank) const {
    const RowTensor& tensor = tensors.inputs[input];
    if (!tensor || tensor.strided) return;
    const int size = has_output_type(input) ? sizeof(Out) : sizeof(In), offset = input * plan.persistent.tensor_bytes;
    const char* const data = static_cast<const char*>(tensor.data);
    int bytes = tile.rows * length * size;
    int64_t start = start_of(tile) * size;
    if (!Config::kAligned) {
      // The packs that hang over the tile's ends are read whole, except at the end of the tensor.
      const int needed = bytes + static_cast<int>(start % kPackBytes);
      start &= -kPackBytes;
      bytes = round_up(needed, kPackBytes);
      if (start + bytes > plan.tiling.elements * size) {
        bytes -= kPackBytes;
        if (bytes + rank < needed) tile.stage[offset + bytes + rank] = data[start + bytes + rank];
      }
    }
    ring.copy(at, offset, data + start, bytes, rank);
  }

  int column_, last_rows_;
  unsigned valid_ = 0;  // a bit for each element
};

/// One task of a persistent kernel. Each step refills the stage that the last one has freed, sums a tile, and writes
/// the tile that is `lag` steps behind, whose other slices have sent their sums meanwhile. The Worker has these parts:
///   load_columns()     reads the parameters
///   reduce(tile)       returns the thread's sums over its part of a row
///   apply(tile, sums)  writes the results, from the sums over the whole row
template <class Config, class Worker>
NORMA_DEVICE void run_steps(Worker& worker, Pipeline& pipeline) {
  Ring& ring = pipeline.ring;
  const auto& params = worker.params;
  const int stages = params.plan.persistent.ring.stages, steps = worker.steps;
  const int lag = Config::kSingleBlock ? 0 : params.plan.persistent.lag;
  RingCursor filled = pipeline.start, summed = pipeline.start, written = pipeline.start;
  const auto fill = [&](int step) {
    worker.fill(ring, filled, step);
    ring.advance(filled);
  };
#pragma unroll 1
  for (int step = 0; step < min(stages, steps); ++step) fill(step);
  worker.load_columns();

  LaggedExchange<Config, typename Worker::Partial> exchange(params.partials, params.plan);
#pragma unroll 1
  for (int step = 0; step - lag < steps; ++step) {
    const int behind = step - lag;
    const bool collects = lag > 0 && behind >= 0;
    if (collects) exchange.request(worker.tile_at(behind).first_row);
    typename Worker::Partial sums = {};
    if (lag == 0 || step < steps) {
      ring.wait(summed);
      // racecheck does not see that a warp's one arrival covers the last bytes of a tensor, which its lanes copy.
      if (!Config::kAligned && step + 1 == steps) __syncthreads();
      if (!worker.is(Phase::apply)) sums = worker.reduce(worker.tile_at(step, ring.stage(summed)));
      if (lag == 0) written = summed;
      ring.advance(summed);
    }
    if (collects) exchange.collect(worker.tile_at(behind).first_row);
    if (!worker.is(Phase::apply)) sums = sum_over<Config>(worker.row_threads, sums);  // whose barrier collect() needs
    if (worker.is_sliced() && !worker.is(Phase::apply) && step < steps)
      send<Config>(params, {worker.tile_at(step).first_row}, worker.task.slice, sums);
    if (lag > 0 && behind < 0) continue;

    if (lag > 0) sums = exchange.merged(params.job);
    if (!worker.is(Phase::reduce)) worker.apply(worker.tile_at(behind, ring.stage(written)), sums);
    ring.advance(written);
    const bool refills = behind + stages < steps;
    if (Config::kPlain && refills) pipeline.pacer.step();
    __syncthreads();
    if (refills) fill(behind + stages);
    worker.store_staged(behind);
  }
  pipeline.start = summed;
}

/// The body of a persistent kernel. A block has several tasks only if its launch is cooperative.
template <class Config, class Worker>
NORMA_DEVICE void run_persistent(const NormParams<NormBackward, RowPlan>& params) {
  ThreadGroup row_threads(params.plan.tiling.threads_per_row, shared_memory());
  const Ring ring(params.plan.persistent.ring);
  Pipeline pipeline{ring, Pacer(params.tensors.pace_counter, params.plan.persistent.lead)};
  const auto tasks = static_cast<unsigned>(params.plan.group_batches * params.plan.slices);
  for (unsigned task = blockIdx.x; task < tasks; task += gridDim.x) {
    Worker worker(params, row_threads, params.template task<Config>(task));
    if (Config::kSingleBlock || task == blockIdx.x) {
      worker.prefetch_saved();
      wait_for_earlier_kernels();
      pipeline.pacer.start();
    }
    run_steps<Config>(worker, pipeline);
    worker.finish();
    if (Config::kSingleBlock) return;
    pipeline.ring.reclaim();
  }
}

}  // namespace norma::gpu
