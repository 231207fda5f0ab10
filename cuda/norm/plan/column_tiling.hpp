// What follows from the size of a slice: its threads' places, and its shared memory.
#pragma once

#include "cuda/norm/plan/column_plan.hpp"

namespace norma::gpu {

/// Cuts the columns into tiles or chunks of about `tile_bytes`, for at most `threads`.
ColumnTiling cut_columns(const Norm& norm, int tile_bytes, int threads);

/// A plan with at least so many bands, and no strategy yet.
ColumnPlan cut_positions(const Problem& problem, const ColumnTiling& columns, int64_t bands);

/// Lays out a block's shared memory, with room for so many partials of each group, and as long a ring as fits into
/// `bytes` in all. If the shortest ring does not fit, it takes more.
void lay_out(const Problem& problem, ColumnPlan& plan, int partials, int bytes);

}  // namespace norma::gpu
