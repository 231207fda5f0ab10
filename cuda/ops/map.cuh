// The one element-wise kernel. A policy says whether its op and its dtypes are fixed, or chosen at run time.
#pragma once

#include "core/backend/map.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"

namespace norma::gpu {

inline constexpr int kMapThreads = 256;

/// Elements [first, last) of a job.
struct MapRange {
  Map job;
  int64_t first, last;
  bool dense[3];                        // whether an input lies as a contiguous result does, aligned to 16 bytes
  std::uint64_t reciprocals[kMaxRank];  // (2^64 - 1) / size, since a GPU has no integer division
};

/// Where one element is in the three inputs and the result.
struct Offsets {
  int64_t in[3], out;
  int64_t column;  // its index on the innermost axis
};

NORMA_DEVICE Offsets locate(const MapRange& range, int64_t index) {
  const Map& job = range.job;
  Offsets at = {};
  const auto advance = [&](int axis, int64_t steps) {
    each_element<3>([&](int k) { at.in[k] += steps * job.in[k].strides[axis]; });
    at.out += steps * job.out.strides[axis];
    if (axis == 0) at.column = steps;
  };
  const auto peel = [&](int axis) {
    int64_t outer = __umul64hi(index, range.reciprocals[axis]);
    outer += index - outer * job.sizes[axis] >= job.sizes[axis] ? 1 : 0;
    advance(axis, index - outer * job.sizes[axis]);
    index = outer;
  };
  // The usual ranks are spelled out, so that their strides are constants of the instructions.
  if (job.rank == 1) return advance(0, index), at;
  peel(0);
  if (job.rank == 2) return advance(1, index), at;
#pragma unroll 1
  for (int axis = 1; axis + 1 < job.rank; ++axis) peel(axis);
  return advance(job.rank - 1, index), at;
}

/// A thread takes Policy::kPacks packs of Policy::kWidth elements, and has all their loads in flight at once.
template <class Policy>
__global__ void __launch_bounds__(kMapThreads) map_kernel(const __grid_constant__ MapRange range) {
  constexpr int kPacks = Policy::kPacks, kStep = kMapThreads * Policy::kWidth;
  const int64_t start = range.first + int64_t{blockIdx.x} * (kPacks * kStep) + threadIdx.x * Policy::kWidth;
  const auto exists = [&](int p) { return start + p * kStep < range.last; };
  const auto at = make_pack<kPacks>([&](int p) { return locate(range, exists(p) ? start + p * kStep : range.first); });
  wait_for_earlier_kernels();
  const auto loaded = make_pack<kPacks>([&](int p) { return Policy::load(range, at[p]); });
  each_element<kPacks>([&](int p) {
    if (exists(p)) Policy::store(range, at[p], loaded[p]);
  });
}

inline bool is_dense(const Map& job, const Operand& operand) {
  int64_t stride = 1;
  for (int axis = 0; axis < job.rank; stride *= job.sizes[axis++]) {
    if (operand.strides[axis] != stride) return false;
  }
  return are_aligned(16, operand.array.data);
}

template <class Policy>
void launch_map(const Queue& queue, const Map& job, int64_t first, int64_t last) {
  MapRange range{job, first, last};
  for (int k = 0; k < 3; ++k) range.dense[k] = is_dense(job, job.in[k]);
  for (int axis = 0; axis + 1 < job.rank; ++axis) range.reciprocals[axis] = UINT64_MAX / job.sizes[axis];
  const int64_t blocks = ceil_div(last - first, kMapThreads * Policy::kPacks * Policy::kWidth);
  launch(queue, map_kernel<Policy>, {blocks, kMapThreads}, range);
}

/// How many of `count` elements go in packs of `width`. A short tensor with a tail is not worth a second launch.
inline int64_t whole_packs(int64_t count, int width) {
  return count % width == 0 || count > (1 << 16) ? count / width * width : 0;
}

/// How many elements, from the first, every operand can move in packs of `width`.
int64_t elements_in_packs(const Map& job, int width);

/// Runs the job's first elements with a kernel made for its op and dtypes, if there is one. Returns their count.
int64_t map_typed(const Queue& queue, const Map& job);

/// Runs a copy whose input and result are contiguous along different axes. False if the job is no such copy, or is
/// small.
bool map_transposed(const Queue& queue, const Map& job);

}  // namespace norma::gpu
