// What the forward and backward row kernels share: which elements a thread owns, and the loop that streams its
// rows through shared memory.
#pragma once

#include "cuda/norm/formulas.cuh"
#include "cuda/norm/launch.cuh"
#include "cuda/norm/mailbox.cuh"
#include "cuda/norm/staging.cuh"

namespace norma::gpu {

/// One thread's share of one slice, which is the same in each of its rows. Packs are aligned in memory, so the
/// first and the last of a slice may hang over its ends.
template <int V>
struct Share {
  NORMA_DEVICE Share(const Norm& norm, const RowPlan& plan, const Team& team, int64_t item) {
    bundle = plan.slices == 1 ? item : item / plan.slices;
    slice = item - bundle * plan.slices;
    const int64_t block_row = plan.team > 32 ? bundle : bundle * (plan.threads >> (__ffs(plan.team) - 1));
    first_row = block_row + team.index();
    steps = steps_from(block_row, norm, plan);
    own_steps = first_row < plan.teams ? steps_from(first_row, norm, plan) : 0;

    segment = plan.slices == plan.pieces ? 0 : slice / plan.pieces;
    const int64_t start = first_row * norm.width() + segment * plan.segment;
    const int capacity = plan.team * plan.packs * V;
    const int64_t cover = (slice - segment * plan.pieces) * capacity - (start & (V - 1));
    begin = max(cover, int64_t{0});
    length = static_cast<int>(max(min(cover + capacity, plan.segment) - begin, int64_t{0}));
    head = static_cast<int>(begin - cover);
    column = team.lane() * V - head;
    offset = start + begin + column;

    pitch = plan.team * V;
    packs = plan.packs;
    while (packs > 0 && column + (packs - 1) * pitch >= length) --packs;
    first_valid = kAll<V> << max(-column, 0) & kAll<V>;
    last_valid = kAll<V> >> min(V, max(column + (packs - 1) * pitch + V - length, 0));
    ragged = Team::any(packs > 0 && (first_valid & last_valid) != kAll<V>);
  }

  NORMA_DEVICE unsigned valid(int pack) const {
    return (pack == 0 ? first_valid : kAll<V>)&(pack == packs - 1 ? last_valid : kAll<V>);
  }

  int64_t bundle, slice, segment;
  int64_t first_row;
  int steps, own_steps;  // rows of the block's first team, and of this one
  int64_t begin;         // of the slice in its segment
  int length, head;      // head: the elements of its first pack that are before it
  int column;            // of this thread's first pack in the slice
  int64_t offset;        // of that pack in the tensor, in the first row
  int pitch, packs;
  unsigned first_valid, last_valid;
  bool ragged;  // some pack of this warp hangs over

 private:
  NORMA_DEVICE static int steps_from(int64_t row, const Norm& norm, const RowPlan& plan) {
    return static_cast<int>(plan.short_steps) + (row < norm.rows() - plan.short_steps * plan.teams ? 1 : 0);
  }
};

/// One of a thread's rows. A team that has run out of rows goes along with its warp, with no packs.
struct Row {
  int64_t index, offset;
  int packs;
  bool active;
  int stage_offset;
  char* stage;  // this thread's first slot
};

/// The part of a row kernel that does not depend on its direction. K is a Variant.
template <class K, bool PerElement, class Job>
class RowWorker {
 public:
  using X = typename K::X;
  using A = typename K::A;
  static constexpr int V = 16 / sizeof(X);
  static constexpr bool kBackward = std::is_same_v<Job, NormBackward>;
  static constexpr int kPacks =
      PerElement ? packs_in_registers(register_arrays(kBackward, K::kCentred, K::kGated, K::kFromOutput), sizeof(X))
                 : 1;
  using Columns = Pack<A, V>[kPacks];

  NORMA_DEVICE RowWorker(const NormLaunch<Job, RowPlan>& launch, Team& team, const Share<V>& share)
      : launch(launch), job(launch.job), plan(launch.plan), team(team), share(share) {}

 protected:
  /// Calls body(pack, valid). A warp with no partial pack runs a copy of the body in which `valid` is a constant.
  /// Indexed: the body uses values in registers, which need a pack number that is known at compile time.
  template <bool Indexed = false, class Body>
  NORMA_DEVICE void each_pack(const Row& row, Body body) const {
    const auto whole = [&](int pack) { body(pack, kAll<V>); };
    const auto partial = [&](int pack) { body(pack, share.valid(pack)); };
    if (!share.ragged) {
      repeat(row.packs, whole);
    } else if constexpr (PerElement && Indexed) {
      unrolled(row.packs, partial);
    } else {
#pragma unroll 1
      for (int pack = 0; pack < row.packs; ++pack) partial(pack);
    }
  }

  template <class Body>
  NORMA_DEVICE static void repeat(int count, Body body) {
    if constexpr (PerElement) {
      unrolled(count, body);
    } else {
#pragma unroll 2
      for (int pack = 0; pack < count; ++pack) body(pack);
    }
  }

  template <int Pack = 0, class Body>
  NORMA_DEVICE static void unrolled(int count, Body body) {
    if constexpr (Pack < kPacks) {
      if (Pack >= count) return;
      body(Pack);
      unrolled<Pack + 1>(count, body);
    }
  }

  /// A stage is [tensor, warp, pack, lane].
  NORMA_DEVICE char* slot(const Row& row, int tensor, int pack) const {
    return row.stage + tensor * plan.tensor_bytes + pack * 512;
  }
  template <class T>
  NORMA_DEVICE Pack<A, V> staged(const Row& row, int tensor, int pack) const {
    return load_pack<A, T, V>(slot(row, tensor, pack));
  }
  template <class T>
  NORMA_DEVICE T* address(const void* tensor, const Row& row, int pack) const {
    return static_cast<T*>(const_cast<void*>(tensor)) + row.offset + static_cast<unsigned>(pack * share.pitch);
  }

  /// Packs that hang over a row's end are read whole, except at the end of the tensor.
  template <class T>
  NORMA_DEVICE void fetch(const void* tensor, const Row& row, int index) const {
    const bool may_pass_end = share.ragged && row.offset + row.packs * share.pitch > plan.elements;
    if (plan.async_copies && !may_pass_end) {
      repeat(row.packs,
             [&](int pack) { start_copy<T, V>(slot(row, index, pack), address<T>(tensor, row, pack), true); });
      return;
    }
#pragma unroll 1
    for (int pack = 0; pack < row.packs; ++pack) {
      const T* source = address<T>(tensor, row, pack);
      const int64_t left = plan.elements - row.offset - pack * share.pitch;
      if (left >= V) start_copy<T, V>(slot(row, index, pack), source, false);
#pragma unroll 1
      for (int e = 0; left < V && e < left; ++e) reinterpret_cast<T*>(slot(row, index, pack))[e] = source[e];
    }
    asm volatile("" ::: "memory");  // the slots are read as another type
  }

  /// V bits for each of the thread's packs.
  NORMA_DEVICE std::uint64_t padding_of(const Row& row) const {
    if (!K::kGated || job.padding == nullptr || !row.active) return 0;
    const std::uint8_t* sample = launch.padding_bits + row.index / job.groups * padding_pitch(plan);
    std::uint64_t bits = 0;
#pragma unroll 4
    for (int pack = 0; pack < row.packs; ++pack) {
      const int64_t bit = 8 + share.begin + share.column + pack * share.pitch;
      const unsigned pair = sample[bit >> 3] | sample[(bit >> 3) + 1] << 8;
      bits |= std::uint64_t{pair >> (bit & 7) & kAll<V>} << (pack * V);
    }
    return bits;
  }
  NORMA_DEVICE static unsigned bits_of(std::uint64_t padding, int pack) {
    return K::kGated ? static_cast<unsigned>(padding >> (pack * V)) & kAll<V> : 0;
  }

  /// The parameter of each of the thread's elements, widened once for all its rows.
  NORMA_DEVICE void load_columns(Columns& columns, Array source, A offset, A missing) const {
    const int64_t first =
        (job.groups == 1 ? 0 : share.first_row % job.groups * job.width()) + share.begin + share.column;
    const bool vectors =
        job.positions == 1 && job.width() % V == 0 && reinterpret_cast<std::uintptr_t>(source.data) % 16 == 0;
    const auto load_vectors = [&](auto type) {
      using T = decltype(type);
      Raw<T, V> raw[kPacks] = {};
      unrolled(share.packs, [&](int pack) { raw[pack] = load_raw<T, V>(source.as<T>() + first + pack * share.pitch); });
      unrolled(kPacks, [&](int pack) {
        columns[pack] = widen<A, T, V>(raw[pack]);
        each_element<V>([&](int e) { columns[pack][e] += offset; });
      });
    };
    if (!source) {
      unrolled(kPacks, [&](int pack) { columns[pack] = make_pack<V>([&](int) { return missing; }); });
    } else if (vectors && source.dtype == job.x_dtype) {
      load_vectors(X{});
    } else if (sizeof(X) == 2 && vectors && source.dtype == DType::f32) {
      load_vectors(float{});
    } else {
      unrolled(kPacks, [&](int pack) {
        columns[pack] = gather_parameters<A, V>(source, offset, first + pack * share.pitch, job.positions,
                                                pack < share.packs ? share.valid(pack) : 0);
      });
    }
  }

  NORMA_DEVICE void load_parameters(bool with_bias) {
    if constexpr (PerElement) {
      load_columns(weights, job.weight, A(job.weight_offset), 1);
      if (with_bias) load_columns(biases, job.bias, 0, 0);
    }
  }

  /// What the formulas need of a row, beside the values in registers.
  struct RowState {
    StatsOf<K> stats;
    A weight = 1, bias = 0;  // of the segment
    std::uint64_t padding = 0;
  };

  NORMA_DEVICE RowState state_of(const Row& row) const {
    RowState state;
    state.padding = padding_of(row);
    if (!PerElement && row.active && (job.weight || job.bias)) {
      const int64_t channel = row.index % job.groups * job.channels + share.segment;
      if (job.weight) state.weight = job.weight.template load_float<A>(channel) + A(job.weight_offset);
      if (K::kCentred && job.bias) state.bias = job.bias.template load_float<A>(channel);
    }
    return state;
  }

  struct Coefficients {
    const RowWorker& worker;
    const RowState& state;
    int pack;

    NORMA_DEVICE const StatsOf<K>& stats(int /*e*/) const { return state.stats; }
    NORMA_DEVICE A weight(int e) const { return PerElement ? worker.weights[pack][e] : state.weight; }
    NORMA_DEVICE A bias(int e) const { return PerElement ? worker.biases[pack][e] : state.bias; }
    NORMA_DEVICE A inverse_weight(int e) const { return worker.inverse_weights[pack][e]; }
  };

  const NormLaunch<Job, RowPlan>& launch;
  const Job& job;
  const RowPlan& plan;
  Team& team;
  const Share<V>& share;
  Columns weights, biases, inverse_weights;  // those that a kernel does not use take no registers
};

/// Each row is fetched some steps ahead, reduced to a Part, and applied once the row's other parts are known.
template <class Worker, class Job>
NORMA_DEVICE void run_rows(const NormLaunch<Job, RowPlan>& launch) {
  using Part = typename Worker::Part;
  const RowPlan& plan = launch.plan;
  Team team(plan.team, shared_memory() + plan.staging_bytes);
  Mailbox<Part> mailbox(launch.mailbox, plan);
  auto* traded = reinterpret_cast<Part*>(shared_memory() + plan.staging_bytes + Team::kSharedBytes);

  for (int64_t turn = blockIdx.x; turn < plan.items; turn += gridDim.x) {
    const Share<Worker::V> share(launch.job, plan, team, launch.item(turn));
    Worker worker(launch, team, share);
    // The loop keeps the place of the row that it applies; the rows that it reduces and fetches are ahead of that.
    int64_t index = share.first_row, offset = share.offset;
    int step = -plan.lag, stage = 0;
    char* const slots = shared_memory() + (threadIdx.x / 32 * plan.packs * 32 + threadIdx.x % 32) * 16;
    const auto row_at = [&](int ahead, int stage_offset) {
      const bool active = step + ahead < share.own_steps;
      return Row{index + ahead * plan.teams,
                 offset + ahead * plan.step_elements,
                 active ? share.packs : 0,
                 active,
                 stage_offset,
                 slots + stage_offset};
    };
    const auto after = [&](int offset) {
      return offset + plan.stage_bytes == plan.staging_bytes ? 0 : offset + plan.stage_bytes;
    };
    index -= plan.lag * plan.teams;
    offset -= plan.lag * plan.step_elements;

    wait_for_earlier_kernels();
#pragma unroll 1
    for (int first = 0; first < plan.stages; ++first) {
      worker.fetch_row(row_at(plan.lag + first, first * plan.stage_bytes));
      commit_copies();
    }
    worker.begin();

#pragma unroll 1
    for (; step < share.steps; ++step, index += plan.teams, offset += plan.step_elements) {
      Part part = {};
      if (step + plan.lag < share.steps) {
        const Row row = row_at(plan.lag, plan.lag > 0 && step >= 0 ? after(stage) : stage);
        worker.enter(row);
        wait_for_copies(plan.stages - 1 - plan.lag);
        worker.arrived(row);
        if (launch.phase != Phase::apply) part = worker.reduce(row);
        if (plan.strategy != Strategy::whole) {
          if (plan.strategy == Strategy::exchange) mailbox.post(part, static_cast<int>(share.slice), threadIdx.x == 0);
          if (launch.phase == Phase::reduce && threadIdx.x == 0) {
            static_cast<Part*>(launch.parts)[row.index * plan.slices + share.slice] = part;
          }
        }
      }
      const Row row = row_at(0, stage);
      if (plan.strategy == Strategy::exchange) {
        if (step < 0) continue;
        if (plan.lag > 0) {
          worker.enter(row);
          worker.arrived(row);
        }
        mailbox.collect(traded, static_cast<int>(plan.slices));
        Team warp(32);
        part = worker.merge(traded, warp);
      }
      if (launch.phase != Phase::reduce) worker.apply(row, part);
      if (step + plan.stages < share.steps) worker.fetch_row(row_at(plan.stages, stage));
      commit_copies();
      stage = after(stage);
    }
    worker.end();
  }
}

template <class K, bool PerElement>
inline constexpr int kRowBlocks =
    resident_row_threads(PerElement, K::kGated || sizeof(typename K::X) == 8) / kMaxThreads;

}  // namespace norma::gpu
