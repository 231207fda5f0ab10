// How columns are cut into slices, and where a slice is in shared memory.
#pragma once

#include "cuda/norm/plan/column_plan.hpp"

namespace norma::gpu {

/// Cuts the columns into tiles or chunks of about `tile_bytes`, for at most `threads`. All positions are one band.
ColumnTiling cut_columns(const Norm& norm, int tile_bytes, int threads);

/// The shared memory that one position of a slice takes, for all inputs.
int position_bytes(const Problem& problem, const ColumnTiling& tiling);

/// Cuts the positions into at most so many bands, and lays out the shared memory, with room for the partials of all
/// slices if the blocks `exchange` them. A band must have fewer than 2^16 positions.
ColumnPlan lay_out(const Problem& problem, const ColumnTiling& tiling, int64_t bands, bool exchanges);

}  // namespace norma::gpu
