// A plan as a few indented lines with the names of its fields, for `norma-bench --explain`.
#pragma once

#include <array>
#include <ostream>

#include "cuda/norm/plan/column_plan.hpp"

namespace norma::gpu {

struct Field {
  const char* name;
  int64_t value;
};

#define FIELD(of, name) \
  Field { #name, (of).name }

/// Leaves out the fields that are zero or false, and a line that has no others.
inline void print_line(std::ostream& out, const char* title, std::initializer_list<Field> fields) {
  bool is_open = false;
  for (const Field& field : fields) {
    if (field.value == 0) continue;
    is_open ? out << ", " : out << "    " << title << ": ";
    out << field.name << ' ' << field.value;
    is_open = true;
  }
  if (is_open) out << '\n';
}

inline void print_common(std::ostream& out, const Plan& plan) {
  print_line(out, "launch",
             {FIELD(plan, blocks), FIELD(plan, threads), FIELD(plan, shared_bytes), FIELD(plan, packs_per_thread),
              FIELD(plan, group_batches), FIELD(plan, slices)});
  const ParameterPlan& parameters = plan.parameters;
  print_line(out, "parameters",
             {FIELD(parameters, per_element), FIELD(parameters, per_group), FIELD(parameters, sums_by_column)});
  if (plan.strategy != Strategy::multi_block) return;
  const Exchange& exchange = plan.exchange;
  print_line(out, "exchange",
             {FIELD(exchange, cooperative), FIELD(exchange, in_cluster), FIELD(exchange, max_polls),
              FIELD(exchange, lookahead)});
}

inline const char* name_of(Strategy strategy) {
  return std::array{"single_block", "multi_block", "two_pass"}.at(static_cast<int>(strategy));
}
inline const char* name_of(Form form) {
  return std::array{"plain", "aligned", "scalar", "by_element", "unaligned", "any"}.at(static_cast<int>(form));
}

inline std::ostream& operator<<(std::ostream& out, const RowPlan& plan) {
  out << "rows, strategy " << name_of(plan.strategy) << ", form " << name_of(plan.form) << '\n';
  print_common(out, plan);
  const RowTiling& tiling = plan.tiling;
  if (tiling.pack_stride == 0)
    print_line(out, "chunks",
               {FIELD(tiling, segments), FIELD(tiling, chunks_per_segment), FIELD(tiling, chunk_size),
                FIELD(tiling, lanes_per_chunk), FIELD(tiling, unaligned), FIELD(tiling, stages_output)});
  print_line(out, "rows",
             {FIELD(tiling, threads_per_row), FIELD(tiling, rows_per_block), FIELD(tiling, rows_per_warp),
              FIELD(tiling, warp_steps), FIELD(tiling, pack_stride)});
  print_line(out, "in registers", {FIELD(plan.in_registers, spread), FIELD(plan.in_registers, lookahead)});
  const RowSharedMemory& shared = plan.shared_memory;
  print_line(out, "shared memory", {FIELD(shared, staging_offset), FIELD(shared, warp_bytes)});
  if (const Persistent& persistent = plan.persistent; persistent.enabled) {
    print_line(out, "persistent",
               {FIELD(persistent, keeps), FIELD(persistent, row_stride), FIELD(persistent, steps),
                FIELD(persistent, stages), FIELD(persistent, lag), FIELD(persistent, step_nanoseconds)});
  }
  return out;
}

inline std::ostream& operator<<(std::ostream& out, const ColumnPlan& plan) {
  out << "columns, strategy " << name_of(plan.strategy) << '\n';
  print_common(out, plan);
  const ColumnTiling& tiling = plan.tiling;
  print_line(out, "tiles", {FIELD(tiling, tiles), FIELD(tiling, bands), FIELD(tiling, chunks)});
  print_line(out, "slice",
             {FIELD(tiling, groups), FIELD(tiling, columns), FIELD(tiling, positions), FIELD(tiling, unaligned)});
  print_line(out, "threads",
             {FIELD(tiling, across), FIELD(tiling, down), FIELD(plan.ring, slots), FIELD(plan.ring, ahead)});
  return out;
}

#undef FIELD

}  // namespace norma::gpu
