// One radix sort orders all rows at once, by keys that have the row's number above the value's bits. So a single long
// row uses the whole GPU, and one instantiation of CUB serves every dtype. Of CUB's segmented sorts, one gives each row
// a single block, and the other waits for the device.
#include <cub/device/device_radix_sort.cuh>
#include <norma/error.hpp>

#include "core/backend/sort.hpp"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {
namespace {

/// A value of 64 bits leaves no room for the row, so it takes two stable sorts: by its low half, and then by its high.
constexpr int kBitsPerRound = 32;

/// Makes the keys for the values' bits from `shift` on. `order` holds indices within rows, which the first round sets.
__global__ void sort_keys_kernel(const __grid_constant__ Sort job, int shift, int bits, std::uint64_t* keys,
                                 std::uint32_t* order) {
  wait_for_earlier_kernels();
  for (int64_t i = global_thread(); i < job.rows * job.length; i += global_threads()) {
    const int64_t row = i / job.length;
    if (shift == 0) order[i] = static_cast<std::uint32_t>(i - row * job.length);
    const auto digits = static_cast<std::uint32_t>(sort_key(job, row, order[i]) >> shift);
    keys[i] = static_cast<std::uint64_t>(row) << bits | digits;
  }
}

__global__ void sorted_indices_kernel(const __grid_constant__ Sort job, const std::uint32_t* order) {
  wait_for_earlier_kernels();
  for (int64_t i = global_thread(); i < job.rows * job.kept; i += global_threads()) {
    job.indices[i] = order[i / job.kept * job.length + i % job.kept];
  }
}

}  // namespace

void sort(Queue& queue, const Sort& job) {
  if (std::max(job.rows, job.length) > int64_t{1} << kBitsPerRound) {
    throw Error("sort or topk: got " + std::to_string(job.rows) + " rows of " + std::to_string(job.length) +
                " elements, but a GPU needs at most 2^32 of each");
  }
  const int64_t count = job.rows * job.length;
  const int bits = std::min(job.key_bits(), kBitsPerRound);
  const int row_bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(job.rows - 1)));
  cub::DoubleBuffer<std::uint64_t> keys(queue.scratch<std::uint64_t>(count), queue.scratch<std::uint64_t>(count));
  cub::DoubleBuffer<std::uint32_t> order(queue.scratch<std::uint32_t>(count), queue.scratch<std::uint32_t>(count));

  std::size_t bytes = 0;
  const auto sort_pairs = [&](void* workspace) {
    check(cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, order, count, 0, bits + row_bits, queue.stream()),
          "cub::DeviceRadixSort::SortPairs");
  };
  sort_pairs(nullptr);  // only sets `bytes`
  void* workspace = queue.scratch<char>(std::max<int64_t>(bytes, 1));
  for (int shift = 0; shift < job.key_bits(); shift += kBitsPerRound) {
    launch(queue, sort_keys_kernel, grid_for(count), job, shift, bits, keys.Current(), order.Current());
    sort_pairs(workspace);
  }
  launch(queue, sorted_indices_kernel, grid_for(job.rows * job.kept), job, order.Current());
}

}  // namespace norma::gpu
