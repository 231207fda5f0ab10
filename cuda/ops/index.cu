// Rows picked by index, and the sum of their gradients, which sorts the indices and so needs no atomics.
#include <cub/device/device_radix_sort.cuh>

#include "core/backend/index.hpp"
#include "cuda/ops/policy.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

/// The job's `inner` counts words, which are as wide as the rows and their addresses allow.
template <class Word>
__global__ void gather_kernel(const __grid_constant__ Indexed job, int threads_per_row, Fault* fault) {
  constexpr int kLoads = kIndexPolicy.gather_packs;
  wait_for_earlier_kernels();
  const ThreadGroup threads(threads_per_row);
  const int64_t inner = job.sizes.inner;
  each_task(threads, job.sizes.outer * job.count, [&](int64_t row, bool active) {
    if (!active) return;
    const int64_t source = source_of_row(job, row, fault);
#pragma unroll 1
    for (int64_t first = threads.rank(); first < inner; first += kLoads * threads.size()) {
      const auto at = [&](int p) { return first + p * threads.size(); };
      const auto words = make_pack<kLoads>(
          [&](int p) { return source >= 0 && at(p) < inner ? job.table.as<Word>()[source + at(p)] : Word{}; });
      each_element<kLoads>([&](int p) {
        if (at(p) < inner) job.picked.as<Word>()[row * inner + at(p)] = words[p];
      });
    }
  });
}

/// Some of a job's indices and some of its table's rows, few enough to be counted in 32 bits.
struct IndexWindow {
  Array indices;
  int count;
  int64_t first_row;
  unsigned rows;

  /// The row that an index names, or `rows` if that is outside.
  NORMA_DEVICE unsigned key(int position) const {
    const std::uint64_t row = std::uint64_t(indices.load<int64_t>(position)) - first_row;
    return row < rows ? static_cast<unsigned>(row) : rows;
  }
};

/// Keys with the equal ones together, and the row of values that each stands for. The arrays end with a whole batch.
struct SortedKeys {
  unsigned *keys, *positions;  // with no positions, key i stands for row i
  int count;
};
constexpr int kBatch = kPackBytes / sizeof(unsigned);

SortedKeys scratch_keys(Queue& queue, int count, bool has_positions) {
  const int room = round_up(count, kBatch);
  return {queue.scratch<unsigned>(room), queue.scratch<unsigned>(has_positions ? room : 0), count};
}

__global__ void list_keys_kernel(const __grid_constant__ IndexWindow window, SortedKeys out) {
  wait_for_earlier_kernels();
  const int64_t position = global_thread();
  if (position >= window.count) return;
  out.keys[position] = window.key(position);
  out.positions[position] = position;
}

/// A warp finds the place of one key by counting those that come before it.
__global__ void __launch_bounds__(kIndexPolicy.counting_threads)
    count_places_kernel(const __grid_constant__ IndexWindow window, SortedKeys out) {
  auto* keys = reinterpret_cast<unsigned*>(shared_memory());
  wait_for_earlier_kernels();
  for (int i = threadIdx.x; i < window.count; i += blockDim.x) keys[i] = window.key(i);
  __syncthreads();
  ThreadGroup warp(kWarpSize);
  const auto position = static_cast<int>(global_thread() / kWarpSize);
  if (position >= window.count) return;
  const unsigned key = keys[position];
  int before = 0;
  for (int i = warp.rank(); i < window.count; i += kWarpSize) before += keys[i] < key + (i < position ? 1 : 0) ? 1 : 0;
  const int place = warp.sum(before);
  if (warp.rank() == 0) out.keys[place] = key, out.positions[place] = position;
}

/// Equal keys keep their order.
SortedKeys sort_keys(Queue& queue, const IndexWindow& window) {
  const SortedKeys first = scratch_keys(queue, window.count, true);
  if (window.count <= kIndexPolicy.most_counted) {
    const int threads = kIndexPolicy.counting_threads;
    const Grid grid{ceil_div(window.count * kWarpSize, threads), dim3(threads), window.count * int{sizeof(unsigned)}};
    launch(queue, count_places_kernel, grid, window, first);
    return first;
  }
  launch(queue, list_keys_kernel, grid_for(window.count), window, first);
  const SortedKeys second = scratch_keys(queue, window.count, true);
  cub::DoubleBuffer<unsigned> keys(first.keys, second.keys), positions(first.positions, second.positions);
  std::size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    const auto bits = static_cast<int>(std::bit_width(window.rows));
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, positions, window.count, 0, bits, queue.stream()),
          "sorting indices");
  };
  sort(nullptr);
  sort(queue.scratch<char>(static_cast<int64_t>(bytes)));
  return {keys.Current(), positions.Current(), window.count};
}

/// One level of the sum of the rows that have equal keys.
struct RunSums {
  SortedKeys sorted;
  unsigned no_key;
  Around sizes;  // of the table
  Array table, values;
  int64_t value_rows;  // for each outer index
  // For each chunk, the sum of the run of keys that it continues from the chunk before, if it does.
  unsigned* carried_keys;
  Array carried;
};

/// A thread walks a chunk of the keys, for V columns. A run of equal keys that starts in the chunk is added to the
/// table, so each row of that has one writer. A run that started earlier is left for the next level.
template <class T, int V>
__global__ void __launch_bounds__(kDefaultThreads) add_runs_kernel(const __grid_constant__ RunSums job) {
  using A = Wide<T>;
  constexpr int kChunk = kIndexPolicy.chunk;
  static_assert(kChunk % kBatch == 0);
  const int64_t inner = job.sizes.inner;
  const std::uint64_t across = inner / V, chunks = ceil_div(job.sorted.count, kChunk);
  wait_for_earlier_kernels();
  for (std::uint64_t task = global_thread(); task < job.sizes.outer * chunks * across; task += global_threads()) {
    const int64_t column = task % across * V, chunk = task / across % chunks, outer = task / across / chunks;
    const T* values = job.values.as<T>() + outer * job.value_rows * inner + column;
    A* table = job.table.as<A>() + outer * job.sizes.length * inner + column;
    const int begin = static_cast<int>(chunk) * kChunk, end = std::min(begin + kChunk, job.sorted.count);

    unsigned key = begin == 0 ? job.no_key : job.sorted.keys[begin - 1];
    if (key != job.sorted.keys[begin]) key = job.no_key;
    if (chunks > 1 && outer == 0 && column == 0) job.carried_keys[chunk] = key;
    A* target = job.carried.as<A>() + (outer * chunks + chunk) * inner + column;
    Pack<A, V> total = {};
#pragma unroll 1
    for (int first = begin; first < end; first += kBatch) {
      auto keys = load_raw<unsigned, kBatch>(job.sorted.keys + first);
      each_element<kBatch>([&](int i) { keys[i] = first + i < end ? keys[i] : job.no_key; });
      const auto positions = job.sorted.positions != nullptr
                                 ? load_raw<unsigned, kBatch>(job.sorted.positions + first)
                                 : make_pack<kBatch>([&](int i) { return static_cast<unsigned>(first + i); });
      const auto added = make_pack<kBatch>(
          [&](int i) { return keys[i] != job.no_key ? load_raw<T, V>(values + positions[i] * inner) : Raw<T, V>{}; });
      const auto old = make_pack<kBatch>([&](int i) {
        const bool starts = keys[i] != job.no_key && keys[i] != (i == 0 ? key : keys[i - 1]);
        return starts ? load_raw<A, V>(table + keys[i] * inner) : Pack<A, V>{};
      });
      each_element<kBatch>([&](int i) {
        if (keys[i] != key) {
          if (key != job.no_key) store_pack(target, total);
          key = keys[i];
          target = table + key * inner;
          total = old[i];
        }
        const auto wide = widen<A, T, V>(added[i]);
        each_element<V>([&](int e) { total[e] += wide[e]; });
      });
    }
    if (key != job.no_key) store_pack(target, total);
  }
}

/// Each level has a chunk's worth fewer keys, however they are spread. So no choice of indices is slow.
void add_runs(Queue& queue, RunSums level) {
  const int chunks = ceil_div(level.sorted.count, kIndexPolicy.chunk), carried = chunks > 1 ? chunks : 0;
  const int64_t columns = level.sizes.outer * level.sizes.inner;
  const SortedKeys next = scratch_keys(queue, carried, false);
  level.carried_keys = next.keys;
  level.carried = {queue.scratch<char>(carried * columns * size_of(level.table.dtype)), level.table.dtype};
  with_float_type(level.values.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int V = kPackBytes / sizeof(Wide<T>);
    const bool in_packs = level.sizes.inner % V == 0 && are_aligned(V * sizeof(T), level.values.data) &&
                          are_aligned(kPackBytes, level.table.data);
    launch(queue, in_packs ? add_runs_kernel<T, V> : add_runs_kernel<T, 1>,
           grid_for(chunks * columns / (in_packs ? V : 1)), level);
  });
  if (carried > 0) add_runs(queue, {next, level.no_key, level.sizes, level.table, level.carried, carried});
}

}  // namespace

void gather(Queue& queue, const Indexed& job) {
  const auto row_bytes = static_cast<std::uintptr_t>(job.sizes.inner * size_of(job.table.dtype));
  const int shift = std::countr_zero(row_bytes | reinterpret_cast<std::uintptr_t>(job.table.data) |
                                     reinterpret_cast<std::uintptr_t>(job.picked.data) | kPackBytes);
  constexpr std::array kernels = {gather_kernel<std::uint8_t>, gather_kernel<std::uint16_t>, gather_kernel<unsigned>,
                                  gather_kernel<uint2>, gather_kernel<uint4>};
  Indexed in_words = job;
  in_words.sizes.inner = static_cast<int64_t>(row_bytes >> shift);
  const int threads_per_row =
      threads_for(ceil_div(in_words.sizes.inner, kIndexPolicy.gather_packs), kIndexPolicy.gather_threads);
  launch(queue, kernels[shift], grid_of_thread_groups(job.sizes.outer * job.count, threads_per_row), in_words,
         threads_per_row, queue.context().fault());
}

void scatter_add(Queue& queue, const Indexed& job) {
  constexpr int64_t kWindow = 1 << 30;
  for (int64_t row = 0; row < job.sizes.length; row += kWindow) {
    for (int64_t first = 0; first < job.count; first += kWindow) {
      const IndexWindow window{job.indices + first, static_cast<int>(std::min(job.count - first, kWindow)), row,
                               static_cast<unsigned>(std::min(job.sizes.length - row, kWindow))};
      add_runs(queue, {sort_keys(queue, window), window.rows, job.sizes, job.table + row * job.sizes.inner,
                       job.picked + first * job.sizes.inner, job.count});
    }
  }
}

}  // namespace norma::gpu
