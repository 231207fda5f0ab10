// The rules that the plans for rows and for columns share.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/norm/plan/plan.hpp"

namespace norma::gpu {

/// Past this many, collecting the other blocks' parts costs a block more than reading its slice again.
inline constexpr int64_t kMaxTradedParts = 1024;

inline int chosen(int tuned, int64_t usual) { return tuned != 0 ? tuned : static_cast<int>(usual); }
inline int pow2_ceil(int64_t n) { return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(n))); }
inline int pow2_floor(int64_t n) { return static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(n))); }
inline int wide_bytes(const Norm& norm) { return size_of(wide_dtype(norm.x_dtype)); }

/// Of what a slice sends to the others.
int part_bytes(const Norm& norm, const Pass& pass);

/// The shared memory that each of `blocks` blocks on a processor can have.
int shared_share(const DeviceProperties& properties, int blocks);

/// On the whole GPU, if the registers of a processor allow `resident_threads`.
int64_t resident_blocks(const DeviceProperties& properties, int resident_threads, const Plan& plan);

/// `threads` are those of a block, if another kernel has decided that.
GradientSums plan_sums(const Norm& norm, int64_t rows, int64_t run, const DeviceProperties& properties,
                       int threads = 0);

/// Sets the fields that follow from the slices and the tuning. `resident` is 0 if the plan has no room to trade.
void choose_strategy(Plan& plan, int64_t resident, const Tuning& tuning);

}  // namespace norma::gpu
