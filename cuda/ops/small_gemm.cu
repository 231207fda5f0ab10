// Small GEMMs, whose time is mostly latency. One launch does both gradients of a product and that of its
// bias, and rounds f32 operands to 16 bits on the way in.
//
// One or more warps make a 32 × 32 tile of the result. They share out the slices of k, and add their tiles in a fixed
// order. A block's tiles are neighbours, so that their warps find each other's operands in the L1 cache.
#include "core/backend/gemm.hpp"
#include "cuda/ops/small_gemm.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

constexpr int kWarps = 16;

/// An operand as lines that run along k: the rows of a, or the columns of b.
struct Factor {
  Array values;
  int64_t batch_stride;
  int pitch, lines;
  bool along_k;  // neighbours in memory are neighbours in a line
};

struct Task {
  Factor a, b;
  Array out, bias, row_sums;
  int k;
  int packed_slices;  // the first ones, which load in packs and with no checks
  unsigned tiles_down, tiles_across, tiles;
  int log2_warps_per_tile;
};

struct Tasks {
  Task tasks[2];
  unsigned first_blocks;  // those after them are the second task's
};

struct Tile {
  int batch, row, column;
};

/// Tiles are counted along strips that are two high.
NORMA_DEVICE Tile tile_at(const Task& task, unsigned index) {
  const unsigned per_matrix = task.tiles_down * task.tiles_across;
  const unsigned batch = task.tiles == per_matrix ? 0 : index / per_matrix;
  const unsigned strip = (index - batch * per_matrix) / (2 * task.tiles_across);
  const unsigned within = index - batch * per_matrix - strip * 2 * task.tiles_across;
  const unsigned two_high = 2 * strip + 1 < task.tiles_down ? 1 : 0;
  return {int(batch), int(2 * strip + (within & two_high)) * kTile, int(within >> two_high) * kTile};
}

/// A lane's patches of every `stride`-th slice. A line past the end reads the last one; its results are dropped.
template <class T, bool AlongK>
class PackedPatches {
 public:
  NORMA_DEVICE PackedPatches(const Factor& factor, int batch, int tile_line, int slice, int stride)
      : step_(stride * kSlice * (AlongK ? 1 : factor.pitch)) {
    const int line = min(tile_line + first_line(), factor.lines - (AlongK ? 1 : 4));
    const int place = slice * kSlice + first_place();
    next_ = factor.values.as<T>() + batch * factor.batch_stride +
            (AlongK ? line * factor.pitch + place : place * factor.pitch + line);
    offsets_ = make_pack<4>([&](int r) { return (AlongK ? min(r, factor.lines - 1 - line) : r) * factor.pitch; });
  }

  NORMA_DEVICE Patch<T, AlongK> next() {
    Patch<T, AlongK> patch;
    each_element<4>([&](int r) { patch.runs[r] = load_raw<T, 4>(next_ + (r == 0 ? 0 : offsets_[r])); });
    next_ += step_;
    return patch;
  }

 private:
  const T* next_;
  Pack<int, 4> offsets_;
  int step_;
};

/// Any patch, element by element. Addresses are clamped, which costs less than a check for each load.
template <class T>
NORMA_DEVICE Patch<float, true> clamped_patch(const Factor& factor, int batch, int tile_line, int slice, int k) {
  const int line = tile_line + first_line(), place = slice * kSlice + first_place();
  const auto lines = make_pack<4>([&](int i) { return min(line + i, factor.lines - 1); });
  const auto places = make_pack<4>([&](int j) { return min(place + j, k - 1); });
  const int line_step = factor.along_k ? factor.pitch : 1, place_step = factor.along_k ? 1 : factor.pitch;
  const T* matrix = factor.values.as<T>() + batch * factor.batch_stride;
  Patch<float, true> patch;
  each_element<4>([&](int i) {
    const T* start = matrix + int64_t{lines[i]} * line_step;
    const auto loaded = make_pack<4>([&](int j) { return start[int64_t{places[j]} * place_step]; });
    patch.runs[i] = make_pack<4>([&](int j) { return place + j < k ? convert<float>(loaded[j]) : 0.0F; });
  });
  return patch;
}

/// Calls `visit` with the type of an array in a product that runs in P.
template <class P, class Visit>
NORMA_DEVICE auto with_stored_type(Array array, Visit visit) {
  if constexpr (sizeof(P) == 2) {
    if (array.dtype != DType::f32) return visit(P{});
  }
  return visit(float{});
}

template <class P, class Visit>
NORMA_DEVICE void with_packed_patches(const Factor& factor, int batch, int line, int slice, int stride, Visit visit) {
  with_stored_type<P>(factor.values, [&](auto type) {
    factor.along_k ? visit(PackedPatches<decltype(type), true>(factor, batch, line, slice, stride))
                   : visit(PackedPatches<decltype(type), false>(factor, batch, line, slice, stride));
  });
}

template <class P>
NORMA_DEVICE void add_slices(const Task& task, Tile tile, int slice, WarpTotals<P>& warp) {
  const int warps_per_tile = 1 << task.log2_warps_per_tile;
  const int packed = (task.packed_slices - slice + warps_per_tile - 1) >> task.log2_warps_per_tile;
  if (packed > 0) {
    with_packed_patches<P>(task.a, tile.batch, tile.row, slice, warps_per_tile, [&](auto left) {
      with_packed_patches<P>(task.b, tile.batch, tile.column, slice, warps_per_tile, [&](auto right) {
      // One slice at a time: the registers of a second would spill, and the other warps hide the wait.
#pragma unroll 1
        for (int i = 0; i < packed; ++i) {
          const auto a = left.next();
          const auto b = right.next();
          warp.add(a, b);
        }
      });
    });
  }
#pragma unroll 1
  for (slice += packed * warps_per_tile; slice * kSlice < task.k; slice += warps_per_tile) {
    const auto patch = [&](const Factor& factor, int line) {
      return with_stored_type<P>(factor.values, [&](auto type) {
        return clamped_patch<decltype(type)>(factor, tile.batch, line, slice, task.k);
      });
    };
    const Patch<float, true> b = patch(task.b, tile.column);
    warp.add(patch(task.a, tile.row), b);
  }
}

/// A tile's threads add up what its warps have found. `thread` is among them, and has the same four columns of each
/// row.
template <class P>
NORMA_DEVICE void store_tile(const Task& task, Tile tile, int thread, WarpMemory* tile_warps, Pack<float, 4> bias) {
  const int m = task.a.lines, n = task.b.lines, warps = 1 << task.log2_warps_per_tile;
  const int pack = thread % 8, column = tile.column + 4 * pack;
#pragma unroll 1
  for (int row = thread / 8; row < kTile && tile.row + row < m && column < n; row += 4 * warps) {
    Pack<float, 4> total = {};
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      const Pack<float, 4> part = tile_warps[warp].result(row, pack);
      each_element<4>([&](int c) { total[c] += part[c]; });
    }
    each_element<4>([&](int c) { total[c] += rounded<P>(bias[c]); });
    with_stored_type<P>(task.out, [&](auto type) {
      using T = decltype(type);
      T* out = task.out.as<T>() + ((tile.batch * m + tile.row + row) * n + column);
      if (n % 4 == 0) return store_pack(out, total);
      each_element<4>([&](int c) {
        if (column + c < n) out[c] = convert<T>(total[c]);
      });
    });
  }
}

template <class P>
__global__ void __launch_bounds__(kWarpSize* kWarps) small_gemm_kernel(const __grid_constant__ Tasks all) {
  const bool second = blockIdx.x >= all.first_blocks;
  const Task& task = all.tasks[second ? 1 : 0];
  const int thread = threadIdx.x & ((kWarpSize << task.log2_warps_per_tile) - 1);
  const unsigned index =
      ((blockIdx.x - (second ? all.first_blocks : 0)) * kWarps + threadIdx.x / kWarpSize) >> task.log2_warps_per_tile;
  const Tile tile = tile_at(task, min(index, task.tiles - 1));
  WarpMemory* own = reinterpret_cast<WarpMemory*>(shared_memory()) + threadIdx.x / kWarpSize;
  WarpTotals<P> warp{*own, task.row_sums && tile.column == 0 && index < task.tiles};
  wait_for_earlier_results();

  const float lane_bias = with_stored_type<P>(task.bias, [&](auto type) {
    const int column = tile.column + threadIdx.x % kWarpSize;
    return task.bias && column < task.b.lines ? convert<float>(task.bias.as<decltype(type)>()[column]) : 0.0F;
  });
  if (index < task.tiles) add_slices(task, tile, thread / kWarpSize, warp);
  // These blocks leave no room beside them, so an earlier start would crowd the next kernel onto the idle SMs.
  let_next_kernel_start();

  const auto bias = make_pack<4>([&](int c) { return __shfl_sync(kWholeWarp, lane_bias, thread % 8 * 4 + c); });
  WarpMemory* tile_warps = own - thread / kWarpSize;
  warp.leave_tile();
  __syncthreads();
  if (index < task.tiles) store_tile<P>(task, tile, thread, tile_warps, bias);

  // The tiles fill all the shared memory that sm_75 has, so the row sums take a turn of their own.
  if (!task.row_sums || __syncthreads_or(warp.sums_rows) == 0) return;
  warp.leave_row_sums();
  __syncthreads();
  if (!warp.sums_rows || thread >= kTile || tile.row + thread >= task.a.lines) return;
  float total = 0;
#pragma unroll 4
  for (int other = 0; other < 1 << task.log2_warps_per_tile; ++other)
    total += tile_warps[other].rows[0][thread / 4][thread % 4];
  task.row_sums.store_float(tile.row + thread, total);
}

constexpr int64_t kLongestSide = 2048, kMostCubes = 4096;

/// Whether four neighbours load as one, and offsets fit an int.
bool loads_in_packs(const Factor& factor) {
  const auto address = reinterpret_cast<std::uintptr_t>(factor.values.data) / size_of(factor.values.dtype);
  return (address | factor.pitch | factor.batch_stride | (factor.along_k ? 0 : factor.lines)) % 4 == 0 &&
         factor.pitch < INT_MAX / (2 * kLongestSide);
}

Task as_task(const Gemm& job) {
  const Factor a{job.a.values, job.a.batch_stride, int(job.a.pitch), int(job.m), !job.a.transposed};
  const Factor b{job.b.values, job.b.batch_stride, int(job.b.pitch), int(job.n), job.b.transposed};
  const int packed_slices = loads_in_packs(a) && loads_in_packs(b) ? int(job.k) / kSlice : 0;
  const unsigned down = ceil_div(a.lines, kTile), across = ceil_div(b.lines, kTile);
  const unsigned tiles = unsigned(job.batch) * down * across;
  return {a, b, job.out, job.bias, job.row_sums, int(job.k), packed_slices, down, across, tiles};
}

}  // namespace

// Tiles this small read each operand many times, and one block walks all of k.
bool is_small_gemm(DType dtype, const GemmSizes& sizes) {
  if (dtype == DType::f64 || std::max({sizes.m, sizes.n, sizes.k}) > kLongestSide) return false;
  return sizes.batch * ceil_div(sizes.m, kTile) * ceil_div(sizes.n, kTile) * ceil_div(sizes.k, kTile) <= kMostCubes;
}

void small_gemm(Queue& queue, std::span<const Gemm> jobs) {
  Tasks all{};
  const std::span tasks(all.tasks, jobs.size());
  std::transform(jobs.begin(), jobs.end(), tasks.begin(), as_task);
  // The longer blocks start first.
  if (tasks.back().k > tasks.front().k) std::swap(tasks.front(), tasks.back());
  int64_t all_slices = 0;
  for (const Task& task : tasks) all_slices += task.tiles * ceil_div(task.k, kSlice);

  // The warps of a tile are in proportion to k, and as many as leaves one block for each SM.
  unsigned blocks = 0;
  for (Task& task : tasks) {
    const int64_t warps_per_tile =
        int64_t{queue.properties().sm_count} * kWarps * ceil_div(task.k, kSlice) / all_slices;
    task.log2_warps_per_tile =
        std::bit_width(static_cast<unsigned>(std::clamp<int64_t>(warps_per_tile, 1, kWarps))) - 1;
    blocks += ceil_div(task.tiles << task.log2_warps_per_tile, kWarps);
    if (&task == &tasks.front()) all.first_blocks = blocks;
  }
  auto* kernel = is_tf32_allowed() ? small_gemm_kernel<TF32> : small_gemm_kernel<float>;
  if (jobs[0].dtype == DType::bf16) kernel = small_gemm_kernel<BF16>;
  if (jobs[0].dtype == DType::f16) kernel = small_gemm_kernel<F16>;
  launch(queue, kernel, {blocks, kWarpSize * kWarps, kWarps * sizeof(WarpMemory)}, all);
}

}  // namespace norma::gpu
