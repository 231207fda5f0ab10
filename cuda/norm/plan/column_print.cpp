#include "cuda/norm/plan/column_plan.hpp"
#include "cuda/norm/plan/print.hpp"

namespace norma::gpu {

std::ostream& operator<<(std::ostream& out, const ColumnPlan& plan) {
  out << "columns, strategy " << name_of(plan.strategy) << '\n';
  print_common(out, plan);
  const ColumnTiling& tiling = plan.tiling;
  print_line(out, "tiles", {FIELD(tiling, tiles), FIELD(tiling, bands), FIELD(tiling, chunks)});
  print_line(out, "slice",
             {FIELD(tiling, groups), FIELD(tiling, columns), FIELD(tiling, positions), FIELD(tiling, unaligned)});
  print_line(out, "threads",
             {FIELD(tiling, threads_x), FIELD(tiling, threads_y), FIELD(tiling, lanes_per_column),
              FIELD(tiling, lanes_per_group)});
  return out;
}

}  // namespace norma::gpu
