// What the persistent row kernels share. A thread keeps the same columns for many rows, with their parameters in
// registers, and the rows come through the block's ring some steps ahead.
#pragma once

#include "cuda/norm/parameters.cuh"
#include "cuda/norm/rows/lagged_exchange.cuh"
#include "cuda/norm/rows/warp_tile.cuh"
#include "cuda/primitives/ring.cuh"

namespace norma::gpu {

/// The options of a persistent kernel.
template <class Plain, Step Fused = Step::none>
struct PersistentVariant : Plain {
  static constexpr Step kStep = Fused;
  static constexpr int packs(bool backward) {
    return packs_in_registers(
        {sizeof(typename Plain::In), Plain::kCentred, Plain::kMaskOrSilu, Plain::kFromOutput, Fused, backward});
  }
};

/// What lasts from one task of a block to its next.
struct Pipeline {
  Ring ring;
  Pacer pacer;
  RingCursor start = {};
};

/// A thread's place in a task, and its way to the ring and to memory.
///
/// In aligned rows, a thread's pack is 16 bytes. In others it is every 32nd element of its warp's chunk, or every n-th
/// for n lanes. So a thread has the same columns, and adds them in the same order, wherever in memory a row starts.
template <class Config, class Job>
class PersistentWorker {
 public:
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Acc = typename Config::Acc;
  static constexpr bool kBackward = std::is_same_v<Job, NormBackward>;
  static constexpr int V = Config::kVector, kPacks = Config::packs(kBackward);
  using Values = Pack<Acc, V>;
  using Columns = Values[kPacks];

  /// The rows of one step.
  struct Tile {
    char* stage;
    int step;
    int64_t first_row;
    int rows;
  };

  NORMA_DEVICE PersistentWorker(const NormParams<Job, RowPlan>& params, ThreadGroup& row_threads, BlockTask task)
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

    slice_start = Config::kPlain ? 0 : int64_t{task.slice} * rows.slice_size;
    length = static_cast<int>(min(plan.tiling.width - slice_start, int64_t{rows.slice_size}));
    const int lane = row_threads.rank() & (lanes() - 1);
    const int chunk_start = row_threads.rank() / kWarpSize * plan.tiling.chunk_size;
    const int chunk_end = Config::kStep == Step::rotary ? length : min(length, chunk_start + plan.tiling.chunk_size);
    column_ = chunk_start + (Config::kAligned ? lane * V : lane);
    if (row_threads.index() >= block_rows || (Config::kStep == Step::rotary && 2 * column_ >= length)) return;
    if constexpr (Config::kAligned) {
      each_element<kPacks>([&](int pack) { valid_ |= column_of(pack) < chunk_end ? kAll<V> << (V * pack) : 0; });
    } else if (column_ < chunk_end) {
      valid_ = ~0U >> (32 - ceil_div(chunk_end - column_, lanes()));
    }
  }

  NORMA_DEVICE bool is(Phase phase) const { return params.template is<Config>(phase); }
  NORMA_DEVICE bool is_sliced() const { return params.template is_sliced<Config>(); }
  NORMA_DEVICE Tile tile_at(int step, char* stage = nullptr) const {
    return {stage, step, first_row + step * plan.persistent.row_stride, step + 1 < steps ? block_rows : last_rows_};
  }
  NORMA_DEVICE bool is_present(const Tile& tile) const { return row_threads.index() < tile.rows; }
  NORMA_DEVICE bool leads(const Tile& tile) const { return row_threads.rank() == 0 && is_present(tile); }
  NORMA_DEVICE int64_t row_in(const Tile& tile) const { return tile.first_row + row_threads.index(); }
  /// Of the first element of a pack, within the slice. A rotation pairs the two halves of a row.
  NORMA_DEVICE int column_of(int pack) const {
    return column_ + pack * (Config::kStep == Step::rotary ? length / 2 : lanes() * V);
  }
  /// From one element of a pack to the next.
  NORMA_DEVICE int spacing() const { return Config::kAligned ? 1 : lanes(); }

  /// Calls body(pack, valid) with a pack number that is known at compile time, as values in registers need.
  template <class Body>
  NORMA_DEVICE void each_pack(bool present, Body body) const {
    const unsigned all = present ? valid_ : 0;
    each_element<kPacks>([&](int pack) {
      const unsigned valid = all >> (V * pack) & kAll<V>;
      if (valid != 0) body(pack, Config::kAligned ? kAll<V> : valid);
    });
  }

  /// Starts the copies of a step's rows.
  NORMA_DEVICE void fill(Ring& ring, RingCursor at, int step) const {
    const Tile tile = tile_at(step, ring.stage(at));
    const bool alone = plan.persistent.warp_per_input;
#pragma unroll 1
    for (int input = alone ? threadIdx.x / kWarpSize : 0; input < plan.persistent.inputs;
         input += alone ? blockDim.x / kWarpSize : 1) {
      start_loads(ring, at, tile, input, alone ? threadIdx.x % kWarpSize : threadIdx.x);
    }
    if ((kBackward || is(Phase::apply)) && leads(tile)) {
      const Acc* stats = static_cast<const Acc*>(job.stats) + row_in(tile) * kStatFields;
      each_element<kStatFields>([&](int i) { ring.copy_own(staged_values(tile) + i, stats + i); });
      if (kBackward && is(Phase::apply)) {
        const Acc* terms = static_cast<const Acc*>(params.dx_terms) + row_in(tile) * 2;
        each_element<2>([&](int i) { ring.copy_own(staged_values(tile) + kStatFields + i, terms + i); });
      }
    }
    ring.commit(at);
  }

  template <class T>
  NORMA_DEVICE Values staged(const Tile& tile, int input, int pack, unsigned valid) const {
    const T* first =
        reinterpret_cast<const T*>(tile.stage + input * plan.persistent.tensor_bytes) + place<T>(tile, pack);
    return read<T>(first, valid);
  }
  NORMA_DEVICE StatsOf<Config> staged_stats(const Tile& tile) const {
    return StatsOf<Config>::load(staged_values(tile), 0, job);
  }
  NORMA_DEVICE DxTerms<Acc> staged_dx_terms(const Tile& tile) const {
    return {staged_values(tile)[kStatFields], staged_values(tile)[kStatFields + 1]};
  }

  /// Where store() puts this thread's results. Those of unaligned rows wait in shared memory for store_staged().
  template <class T>
  NORMA_DEVICE T* target(const Tile& tile, int output) const {
    if constexpr (Config::kAligned) {
      return tensors.outputs[output].template row<T>(row_in(tile), plan.tiling.width) + slice_start;
    } else {
      return results<T>(tile, output) + head<T>(tile) + row_threads.index() * length;
    }
  }
  template <class T>
  NORMA_DEVICE void store(T* target, int pack, const Values& values, unsigned valid) const {
    if constexpr (Config::kAligned) {
      store_pack(target + column_of(pack), values);
    } else {
      each_valid(valid, [&](int e, int at) { target[column_of(pack) + at] = convert<T>(values[e]); });
    }
  }
  /// The whole block writes a step's results in whole packs, after a barrier.
  NORMA_DEVICE void store_staged(int step) const {
    if (Config::kAligned || is(Phase::reduce)) return;
    store_staged<std::conditional_t<kBackward, In, Out>>(tile_at(step), 0);
    store_staged<In>(tile_at(step), 1);
  }

  template <bool WithBias>
  NORMA_DEVICE void load_parameters(Columns& weights, Columns& biases) const {
    const int64_t set = job.groups == 1 ? run : (first_row + row_threads.index()) % job.groups;
    const int64_t first = set * plan.tiling.width + slice_start;
    with_parameter_type<In>(job, [&](auto type) {
      RawParameters<decltype(type), V> raw[kPacks];
      each_pack(true, [&](int pack, unsigned valid) {
        raw[pack].start_at(job, first + column_of(pack));
        Config::kAligned ? raw[pack].template load<WithBias>(job)
                         : raw[pack].template gather<WithBias>(job, lanes(), valid);
      });
      each_element<kPacks>([&](int pack) { raw[pack].widen_into(weights[pack], biases[pack]); });
    });
    each_element<kPacks>(
        [&](int pack) { each_element<V>([&](int e) { weights[pack][e] += Acc(job.weight_offset); }); });
  }

  NORMA_DEVICE void load_branch_scales(Columns& scales) const {
    const auto load = [&](auto type) {
      const auto* row = tensors.branch_scale.template as<decltype(type)>() + run * plan.tiling.width;
      each_pack(true, [&](int pack, unsigned valid) { scales[pack] = read(row + column_of(pack), valid); });
    };
    tensors.branch_scale.dtype == job.x_dtype ? load(In{}) : load(Acc{});
  }

  /// The cosines and sines of a row. They are asked for a step before they are needed.
  struct Rotation {
    Values cos, sin;

    /// The gradient of a rotation is the rotation in the other `direction`.
    NORMA_DEVICE void apply(Values& first, Values& second, Acc direction) const {
      each_element<V>([&](int e) {
        const Acc a = first[e], b = second[e], s = direction * sin[e];
        first[e] = fma(a, cos[e], -b * s);
        second[e] = fma(b, cos[e], a * s);
      });
    }
  };
  NORMA_DEVICE void request_rotation(Rotation& rotation, int step) const {
    if (step >= steps || !is_present(tile_at(step)) || valid_ == 0) return;
    const int64_t row = row_in(tile_at(step));
    rotation = {read(tensors.cos.template strided_row<const Acc>(row) + column_, kAll<V>),
                read(tensors.sin.template strided_row<const Acc>(row) + column_, kAll<V>)};
  }

  const NormParams<Job, RowPlan>& params;
  const Job& job;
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

  NORMA_DEVICE int lanes() const { return plan.tiling.lanes_per_chunk; }
  NORMA_DEVICE int64_t start_of(const Tile& tile) const { return tile.first_row * plan.tiling.width + slice_start; }
  /// A tile has the same alignment in shared memory as in its tensor, so this many elements come before it.
  template <class T>
  NORMA_DEVICE int head(const Tile& tile) const {
    return Config::kAligned ? 0 : static_cast<int>(start_of(tile)) & (kInPack<T> - 1);
  }
  template <class T>
  NORMA_DEVICE int place(const Tile& tile, int pack) const {
    return head<T>(tile) + row_threads.index() * length + column_of(pack);
  }
  /// A row's statistics follow the tiles of the stage, and in a second pass its DxTerms follow those.
  NORMA_DEVICE Acc* staged_values(const Tile& tile) const {
    return reinterpret_cast<Acc*>(tile.stage + plan.persistent.values_offset) + row_threads.index() * kStatFields;
  }
  /// Steps take turns with two areas, so that one barrier in each is enough.
  template <class T>
  NORMA_DEVICE T* results(const Tile& tile, int output) const {
    return reinterpret_cast<T*>(shared_memory() + plan.persistent.ring.end() +
                                (2 * output + (tile.step & 1)) * plan.persistent.tensor_bytes);
  }

  /// Calls body(e, distance from the first element). Whole packs of whole warps get constant distances.
  template <class Body>
  NORMA_DEVICE void each_valid(unsigned valid, Body body) const {
    if (valid == kAll<V> && lanes() == kWarpSize) return each_element<V>([&](int e) { body(e, e * kWarpSize); });
    each_element<V>([&](int e) {
      if ((valid >> e & 1) != 0) body(e, e * lanes());
    });
  }

  template <class T>
  NORMA_DEVICE Values read(const T* first, unsigned valid) const {
    if constexpr (Config::kAligned) return load_pack<Acc, T, V>(first);
    Values values = {};
    each_valid(valid, [&](int e, int at) { values[e] = convert<Acc>(first[at]); });
    return values;
  }

  /// `rank` is this thread's among those that copy a contiguous tile.
  NORMA_DEVICE void start_loads(Ring& ring, RingCursor at, const Tile& tile, int input, int rank) const {
    const RowTensor& tensor = tensors.inputs[input];
    if (!tensor) return;
    const bool is_out = kBackward && (input == kStagedDy || (input == kStagedX && Config::kFromOutput));
    const int size = is_out ? sizeof(Out) : sizeof(In);
    const char* const data = static_cast<const char*>(tensor.data);
    int offset = input * plan.persistent.tensor_bytes, bytes = length * size, threads = blockDim.x;
    int64_t start = start_of(tile) * size;
    if (tensor.strided) {
      if (!is_present(tile)) return;
      start = (tensor.strided_start(row_in(tile)) + slice_start) * size;
      offset += row_threads.index() * bytes;
      rank = row_threads.rank(), threads = row_threads.size();
    } else if (bytes *= tile.rows; !Config::kAligned) {
      // The packs that hang over the tile's ends are read whole, except at the end of the tensor.
      const int needed = bytes + static_cast<int>(start % kPackBytes);
      start &= -kPackBytes;
      bytes = round_up(needed, kPackBytes);
      if (start + bytes > plan.tiling.elements * size) {
        bytes -= kPackBytes;
        if (bytes + rank < needed) tile.stage[offset + bytes + rank] = data[start + bytes + rank];
      }
    }
    ring.copy(at, offset, data + start, bytes, rank, threads);
  }

  template <class T>
  NORMA_DEVICE void store_staged(const Tile& tile, int output) const {
    if (!tensors.outputs[output]) return;
    constexpr int kWidth = kInPack<T>;
    const T* source = results<T>(tile, output);
    T* const target = static_cast<T*>(tensors.outputs[output].data) + start_of(tile) - head<T>(tile);
    const auto write = [&](int at, unsigned valid) {
      store_raw<T, kWidth>(target + at, load_raw<T, kWidth>(source + at), valid);
    };
    const int begin = head<T>(tile), end = begin + tile.rows * length;
    each_whole_pack<kWidth>(begin, end, threadIdx.x, blockDim.x, false, write);
    each_edge_pack<kWidth>(begin, end, threadIdx.x, blockDim.x, write);
  }

  int column_, last_rows_;
  unsigned valid_ = 0;  // a bit for each element
};

/// One task of a persistent kernel. Each step refills the stage that the last one has freed, sums a tile, and writes
/// the tile that is `lag` steps behind, whose other slices have sent their sums meanwhile. The Worker has these parts:
///   load_columns()     reads the parameters
///   reduce(tile)       returns the sums over the block's slice of the thread's row
///   apply(tile, sums)  writes the results, from the sums over the whole row
template <class Config, class Worker>
NORMA_DEVICE void run_steps(Worker& worker, Pipeline& pipeline) {
  Ring& ring = pipeline.ring;
  const auto& params = worker.params;
  const int stages = params.plan.persistent.ring.stages, steps = worker.steps;
  const int lag = Config::kPlain ? 0 : params.plan.persistent.lag;
  RingCursor filled = pipeline.start, summed = pipeline.start, written = pipeline.start;
  const auto fill = [&](int step) {
    worker.fill(ring, filled, step);
    ring.advance(filled);
  };
  // The parameters do not queue behind all the stages, or the first row would wait for the last.
  fill(0);
  worker.load_columns();
  int next = 1;

  LaggedExchange<Config, typename Worker::Partial> exchange(params.partials, params.plan);
#pragma unroll 1
  for (int step = 0;; ++step) {
    const int behind = step - lag;
    if (lag > 0 && behind >= 0 && behind < steps) exchange.collect(worker.tile_at(behind).first_row, behind);
    const int ahead = min(max(behind, 0) + stages, steps);
    if (threadIdx.x == 0 && behind > 0 && next < ahead) pipeline.pacer.step();
    if (step > 0) __syncthreads();
#pragma unroll 1
    for (; next < ahead; ++next) fill(next);
    if (behind > 0) worker.store_staged(behind - 1);
    if (behind == steps) break;

    typename Worker::Partial sums = {};
    if (step < steps) {
      ring.wait(summed);
      const auto tile = worker.tile_at(step, ring.stage(summed));
      if (!worker.is(Phase::apply)) {
        sums = worker.reduce(tile);
        if (worker.is_sliced()) send<Config>(params, tile.first_row, worker.task.slice, sums);
      }
      if (lag == 0) written = summed;
      ring.advance(summed);
    }
    if (lag > 0 && behind >= -1 && behind + 1 < steps) exchange.request(worker.tile_at(behind + 1).first_row);
    if (behind < 0 || worker.is(Phase::reduce)) continue;
    if (lag > 0) sums = exchange.merged(behind, params.job);
    worker.apply(worker.tile_at(behind, ring.stage(written)), sums);
    ring.advance(written);
  }
  pipeline.start = summed;
}

/// The body of a persistent kernel. A block has several tasks only if its launch is cooperative.
template <class Config, class Worker, class Job>
NORMA_DEVICE void run_persistent(const NormParams<Job, RowPlan>& params) {
  ThreadGroup row_threads(params.plan.tiling.threads_per_row, shared_memory());
  const Ring ring(params.plan.persistent.ring, blockDim.x / kWarpSize);
  wait_for_earlier_kernels();
  Pipeline pipeline{ring, Pacer(threadIdx.x == 0 ? params.tensors.pace_counter : nullptr, params.plan.persistent.lead)};
  const auto tasks = static_cast<unsigned>(params.plan.group_batches * params.plan.slices);
  for (unsigned task = blockIdx.x; task < tasks; task += gridDim.x) {
    Worker worker(params, row_threads, params.template task<Config>(task));
    run_steps<Config>(worker, pipeline);
    worker.finish();
    if (Config::kPlain) return;
    pipeline.ring.reclaim();
  }
}

}  // namespace norma::gpu
