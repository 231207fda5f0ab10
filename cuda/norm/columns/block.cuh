// What the two passes of a block have in common: its start, the arithmetic up to the activation, and its reduction.
#pragma once

#include "cuda/norm/columns/tables.cuh"
#include "cuda/norm/formulas.cuh"

namespace norma::gpu {

/// A power of two of a warp's lanes, which add up one thing together. The whole warp calls each sum.
class Lanes {
 public:
  NORMA_DEVICE explicit Lanes(int log_size) : log_size_(log_size) {}

  NORMA_DEVICE int size() const { return 1 << log_size_; }
  NORMA_DEVICE int index() const { return threadIdx.x >> log_size_; }
  NORMA_DEVICE int rank() const { return threadIdx.x & (size() - 1); }
  NORMA_DEVICE bool any(bool flag) const { return __any_sync(kWholeWarp, flag) != 0; }

  template <class Sums>
  NORMA_DEVICE Sums sum(Sums own) const {
    __syncwarp();
#pragma unroll
    for (int round = 0; 1 << round < kWarpSize && round < log_size_; ++round) {
      const auto [a, b] = own;
      own = {a + __shfl_xor_sync(kWholeWarp, a, 1 << round), b + __shfl_xor_sync(kWholeWarp, b, 1 << round)};
    }
    return own;
  }

  /// The sum of `count` pairs in shared memory.
  template <class Sums>
  NORMA_DEVICE Sums sum(const Pack<Sums, 1>* first, int count, int stride) const {
    Sums total{0, 0};
    const int step = stride * size();
    first += rank() * stride;
#pragma unroll 1
    for (int left = count - rank(); left > 0; left -= kTermsAtOnce * size(), first += kTermsAtOnce * step) {
      const auto terms =
          make_pack<kTermsAtOnce>([&](int i) { return i * size() < left ? first[i * step] : Pack<Sums, 1>{}; });
      each_element<kTermsAtOnce>([&](int i) { total = add_fields(total, terms[i][0]); });
    }
    return sum(total);
  }

 private:
  int log_size_;
};

/// The lanes that hold the sums of one group of a slice.
struct GroupLanes : Lanes {
  NORMA_DEVICE GroupLanes(const ColumnTiling& tiling, const Slice& slice)
      : Lanes(tiling.log_group_lanes), has_group(index() < slice.groups), leads(has_group && rank() == 0) {}

  bool has_group, leads;
};

/// A Normaliser for each of a thread's columns, with the column's weight and bias folded into its second step.
template <class Config>
struct Coefficients {
  using Values = Pack<typename Config::Acc, Config::kPack>;
  Pack<Normaliser<typename Config::Acc>, Config::kPack> columns;

  NORMA_DEVICE Values deviations(const Values& x) const {
    return make_pack<Config::kPack>([&](int e) {
      return Config::kCentred ? fma(x[e], columns[e].factor, -columns[e].centre) : x[e] * columns[e].factor;
    });
  }
  /// x̂·γ + β, or x̂ if each position has a weight.
  NORMA_DEVICE Values affine(const Values& d) const {
    return make_pack<Config::kPack>([&](int e) {
      return Config::kCentred ? fma(d[e], columns[e].gain, columns[e].offset) : d[e] * columns[e].gain;
    });
  }
};

struct LoopOptions {
  bool silu = false, relu = false, masked = false, adds = false;
};

template <class Config>
struct Block {
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kPack;

  const typename Config::Params& params;
  const Slice slice;
  const Share<Config> share;
  const Tables<Config> tables;

  NORMA_DEVICE Block(const typename Config::Params& params, BlockTask task)
      : params(params), slice(params.job, params.plan.tiling, task), share(params, slice), tables(params, slice) {}

  /// Starts the copies for the first sweep, and loads the tables.
  NORMA_DEVICE void start() const {
    // The first blocks start while the kernel before them ends. They may not read yet, but L2 is never out of date.
    if (!Config::kBackward && blockIdx.x < params.plan.early_blocks) share.prefetch();
    tables.load([&] { params.start([&] { share.fill(); }); },
                [&] { share.fill_from(packs_in_flight(Config::kBackward)); });
    if (params.phase == Phase::apply) wait_for_all_copies();
    // The forward pass reads no table until its sums have passed a barrier.
    if (Config::kBackward || params.phase == Phase::apply) __syncthreads();
  }

  /// While this block waits for others, L2 fetches the slice of one that starts later.
  NORMA_DEVICE void look_ahead() const {
    const auto later = blockIdx.x + static_cast<unsigned>(params.plan.exchange.lookahead);
    if (later == blockIdx.x || later >= gridDim.x || threadIdx.x >= 2 * kWarpSize) return;
    const Slice other(params.job, params.plan.tiling, params.template task<Config>(later));
    using In = typename Config::In;
#pragma unroll 1
    for (int position = threadIdx.x; position < other.positions; position += 2 * kWarpSize) {
      const int64_t first = (other.first_line() + position) * params.plan.tiling.pitch + other.first_column();
#pragma unroll 1
      for (int column = 0; column < other.columns(); column += kLineBytes / sizeof(In)) {
        prefetch_line_to_l2(static_cast<const In*>(params.job.x) + first + column);
        if constexpr (Config::kBackward) prefetch_line_to_l2(static_cast<const In*>(params.job.dy) + first + column);
      }
    }
  }

  /// The slice's column of an element of the thread's pack. One that is not valid goes along with its neighbour.
  NORMA_DEVICE int column(int e) const { return min(max(share.first_column + e, 0), slice.columns() - 1); }

  NORMA_DEVICE Coefficients<Config> coefficients() const {
    const auto with = [&](auto entry_of) -> Coefficients<Config> {
      return {make_pack<V>([&](int e) {
        const Normaliser<Acc> plain = tables.group_at(column(e)).normaliser;
        if (Config::kPerPosition) return plain;
        const auto [weight, bias] = tables.parameters(entry_of(column(e)));
        return Normaliser<Acc>{plain.factor, plain.centre, plain.gain * weight, fma(plain.offset, weight, bias)};
      })};
    };
    if (tables.has_weight_per_group()) return with([&](int column) { return tables.group_of(column); });
    return with([](int column) { return column; });
  }

  NORMA_DEVICE bool is_masked() const { return Config::kHasOptions && params.job.padding != nullptr; }
  NORMA_DEVICE bool is_padding(int position) const { return params.job.padding[slice.first_line() + position] != 0; }

  /// Calls body(step, options) for each of the thread's packs. Without a mask, each activation has a copy of the loop
  /// in which the options are constants.
  template <Direction Way, class Body>
  NORMA_DEVICE void sweep(Body body) const {
    const Norm& norm = params.job;
    const auto with = [&](LoopOptions options) {
      share.template sweep<Way>([&](const typename Share<Config>::Step& step) { body(step, options); });
    };
    if constexpr (Config::kHasOptions) {
      if (is_masked()) return with({norm.silu, norm.relu, true});
      if constexpr (!Config::kBackward) {
        if (params.job.addend != nullptr) return with({.relu = norm.relu, .adds = true});
      }
      if (norm.silu) return with({.silu = true});
      if (norm.relu) return with({.relu = true});
    }
    with({});
  }

  /// The whole block adds up the threads' sums for each cell, passes them through finish(column, sums, saves), and adds
  /// up the cells of each group. The group's lanes get the result. One thread `saves` for each cell.
  template <class Sums, class Finish>
  NORMA_DEVICE Sums sum_groups(Pack<Sums, V> own, Finish finish) const {
    const ColumnTiling& tiling = params.plan.tiling;
    const ColumnSharedMemory& layout = params.plan.shared_memory;
    auto* sums = reinterpret_cast<Pack<Sums, 1>*>(shared_memory());
    auto* totals = reinterpret_cast<Pack<Sums, 1>*>(shared_memory() + layout.totals_offset);
    if (tiling.cell_shift != 0) {
      each_element<V - 1>([&](int e) { own[0] = add_fields(own[0], own[e + 1]); });
      if (share.valid != 0) sums[share.row * layout.pitch + skewed(share.lane)] = {own[0]};
    } else {
      each_element<V>([&](int e) {
        if ((share.valid >> e & 1) != 0) sums[share.row * layout.pitch + skewed(share.first_column + e)] = {own[e]};
      });
    }
    __syncthreads();
    const GroupLanes group(tiling, slice);
    if (tiling.columns >> tiling.cell_shift == tiling.groups) {  // each group is one cell
      const Sums total = group.sum(sums + skewed(group.index()), group.has_group ? tiling.down : 0, layout.pitch);
      return group.has_group ? finish(group.index() << tiling.cell_shift, total, group.leads) : total;
    }
    const Lanes lanes(tiling.log_cell_lanes);
    const int cells = slice.columns() >> tiling.cell_shift;
#pragma unroll 1
    for (int first = 0; first < cells; first += params.plan.threads >> tiling.log_cell_lanes) {
      const int cell = first + lanes.index();
      const Sums total = lanes.sum(sums + skewed(cell), cell < cells ? tiling.down : 0, layout.pitch);
      if (cell < cells && lanes.rank() == 0) totals[cell] = {finish(cell << tiling.cell_shift, total, true)};
    }
    __syncthreads();
    const int width = slice.width >> tiling.cell_shift;
    return group.sum(totals + group.index() * width, group.has_group ? width : 0, 1);
  }
};

}  // namespace norma::gpu
