// Which rows and columns a thread of a persistent kernel has. It keeps the same columns in all of its rows.
#pragma once

#include "cuda/norm/rows/warp_tile.cuh"

namespace norma::gpu {

/// One of a thread's rows.
struct ThreadRow {
  int64_t index;
  int64_t offset;  // of the thread's first pack, in a contiguous tensor
  int steps_left;  // this one too

  NORMA_DEVICE bool is_present() const { return steps_left > 0; }
};

/// Packs are aligned in memory, and all of a thread's rows start at the same place in a pack. So the first and the last
/// pack of an unaligned row hang over its ends, in each row by as much.
template <class Config, int Packs>
struct PersistentPlace {
  static constexpr int V = Config::kVector;

  NORMA_DEVICE PersistentPlace(const RowPlan& plan, const ThreadGroup& threads, BlockTask task) : plan(plan) {
    const Persistent& rows = plan.persistent;
    run = rows.runs == 1 ? 0 : task.group_batch / rows.batches_per_run;
    batch = task.group_batch - run * rows.batches_per_run;
    const int64_t block_start = int64_t{batch} * plan.tiling.rows_per_block, start = block_start + threads.index();
    block_rows = static_cast<int>(min(rows.row_stride - block_start, int64_t{plan.tiling.rows_per_block}));
    const int64_t first_row = run * rows.run_length + start;
    const auto steps_from = [&](int64_t row) { return rows.steps - (row < rows.rows_in_last_step ? 0 : 1); };
    const int steps = start >= rows.row_stride ? 0 : steps_from(start);
    block_steps = steps_from(block_start);

    const int overhang = Config::kAligned ? 0 : static_cast<int>(first_row * plan.tiling.width) & (V - 1);
    const int64_t cut = (Config::kSingleBlock ? 0 : int64_t{task.slice} * rows.slice_size) - overhang;
    slice_start = Config::kSingleBlock ? 0 : max(cut, int64_t{0});
    length = static_cast<int>(Config::kSingleBlock ? plan.tiling.width
                                                   : min(cut + rows.slice_size, plan.tiling.width) - slice_start);
    column = static_cast<int>(cut - slice_start) + threads.rank() * V;
    left_ = threads.rank() * V < plan.tiling.pack_stride ? length - column : 0;
    if (!Config::kAligned)
      each_element<Packs>([&](int pack) { valid_ |= valid_in<V>(column + distance_to(pack), 0, length) << V * pack; });
    first = {first_row, first_row * plan.tiling.width + slice_start + column, steps};
  }

  /// The thread's row so many steps after `row`.
  NORMA_DEVICE ThreadRow after(const ThreadRow& row, int steps) const {
    const Persistent& rows = plan.persistent;
    return {row.index + steps * rows.row_stride, row.offset + steps * rows.step_elements, row.steps_left - steps};
  }
  /// The row that takes the stage of `row`.
  NORMA_DEVICE ThreadRow after_ring(const ThreadRow& row) const {
    const Persistent& rows = plan.persistent;
    return {row.index + rows.ring_rows, row.offset + rows.ring_elements, row.steps_left - rows.stages};
  }
  NORMA_DEVICE int distance_to(int pack) const { return pack * plan.tiling.pack_stride; }

  /// The thread's first pack in a row.
  template <class T>
  NORMA_DEVICE T* address(const RowTensor& tensor, const ThreadRow& row) const {
    if (__builtin_expect(tensor.strided, false))
      return keep_in_register(tensor.strided_row<T>(row.index) + slice_start + column);
    return keep_in_register(static_cast<T*>(tensor.data) + row.offset);
  }

  /// Calls body(pack, valid), if the row is there. The pack's number is known at compile time, as values in registers
  /// need.
  template <class Body>
  NORMA_DEVICE void each_pack(const ThreadRow& row, Body body) const {
    each_element<Packs>([&](int pack) {
      const unsigned valid = Config::kAligned ? kAll<V> : valid_ >> V * pack & kAll<V>;
      if (row.is_present() && distance_to(pack) < left_) body(pack, valid);
    });
  }

  const RowPlan& plan;
  unsigned run, batch;  // among the runs, and among the run's batches of rows
  ThreadRow first;
  int64_t slice_start;
  int block_rows, block_steps;
  int length, column;  // of the slice, and in it; the column is negative if the first pack hangs over

 private:
  int left_;            // the slice's columns from the thread's first on
  unsigned valid_ = 0;  // a bit for each element
};

}  // namespace norma::gpu
