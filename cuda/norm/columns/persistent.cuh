// The column kernel for tiles that several blocks share. Its blocks are persistent, and their slices pass through a
// ring, so that memory stays busy while the blocks trade their sums. Each warp has one role:
//
//   summing warps   sum each slice as it arrives, and post the partial sums
//   helper warps    each look after one stage: fill it, and get the sums of the whole groups for it
//   writing warps   write the result of each slice whose groups are complete, and free its stage
#pragma once

#include <cooperative_groups.h>

#include "cuda/norm/columns/sums.cuh"
#include "cuda/norm/exchange.cuh"
#include "cuda/primitives/ring.cuh"

namespace norma::gpu {

template <class Config, class Job>
class ColumnPipeline {
  using In = typename Config::In;
  using Acc = typename Config::Acc;
  using Partial = ColumnPartial<Job, Acc>;
  using Exchange = PartialExchange<Acc, Partial, Config::kCentred>;
  /// What happens to a stage. Each has a barrier, and the first are those of the Ring.
  enum Event { kFull, kSummed, kReady, kFree };

 public:
  /// The whole block calls this.
  NORMA_DEVICE explicit ColumnPipeline(const ColumnParams<Job>& params)
      : params_(params), plan_(params.plan), ring_(plan_.stages, 1), exchange_(params.partials) {
    const auto slices = static_cast<unsigned>(plan_.slices);
    first_ = {blockIdx.x / slices, blockIdx.x % slices};
    const bool takes_last_step =
        first_.group_batch + int64_t{plan_.ring.steps - 1} * plan_.ring.tile_stride < plan_.group_batches;
    steps_ = plan_.ring.steps - (takes_last_step ? 0 : 1);
    if (const RingCursor at{static_cast<int>(threadIdx.x)}; at.stage < plan_.stages.stages) {
      const int warps = plan_.tiling.threads / kWarpSize;
      barrier(kSummed, at).init(warps);
      barrier(kReady, at).init(1);
      barrier(kFree, at).init(warps + 1);
    }
    __syncthreads();
  }

  NORMA_DEVICE void run() {
    const int threads = plan_.tiling.threads, rank = threadIdx.x;
    const RingCursor own{(rank - 2 * threads) / kWarpSize};  // of a helper warp
    if (rank < threads) {
      empty_exchange();
      if (rank < kWarpSize) arrive_at_first(plan_.ring.ahead);
    } else if (rank < 2 * threads) {
      arrive_at_first(plan_.stages.stages);
    } else if (own.stage < min(plan_.ring.ahead, steps_)) {
      fill(own, own.stage, true);
    }
    cooperative_groups::this_grid().sync();  // which the first copies hide

    if (rank < threads) {
      sum_slices();
    } else if (rank < 2 * threads) {
      write_slices();
    } else {
      look_after(own);
    }
  }

 private:
  NORMA_DEVICE Barrier& barrier(Event event, RingCursor at) const {
    return reinterpret_cast<Barrier*>(shared_memory() +
                                      plan_.stages.barriers_offset)[event * plan_.stages.stages + at.stage];
  }
  NORMA_DEVICE Tables<Config> tables_at(RingCursor at) const { return {plan_, 2 * at.stage + at.parity}; }
  NORMA_DEVICE Share<Config, Job> share_at(RingCursor at, ThreadPlace place) const {
    return {params_, tables_at(at).slice(), tables_at(at), ring_.stage(at), place};
  }

  // The exchange has the partial sums as [group, slice], and then the sums of each whole group.
  NORMA_DEVICE int64_t partials_of(int64_t row) const { return row * plan_.slices; }
  NORMA_DEVICE int64_t total_of(int64_t row) const { return partials_of(params_.job.rows()) + row; }

  NORMA_DEVICE void empty_exchange() const {
    const int64_t packs = ceil_div(params_.exchange_words, kPackBytes / int64_t{sizeof kEmptyWord});
    const int threads = plan_.tiling.threads;
#pragma unroll 1
    for (int64_t i = blockIdx.x * threads + threadIdx.x; i < packs; i += gridDim.x * threads) {
      static_cast<uint4*>(params_.partials)[i] = {kEmptyWord, kEmptyWord, kEmptyWord, kEmptyWord};
    }
  }

  /// A stage may be filled once the writing warps are done with it, and the slice `ahead` steps earlier has arrived.
  /// The first stages have nothing to wait for.
  NORMA_DEVICE void arrive_at_first(int stages) const {
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) barrier(kFree, {stage}).arrive_as_warp();
  }

  NORMA_DEVICE void sum_slices() const {
    const ThreadPlace place(plan_.tiling, threadIdx.x);
    RingCursor at, next{plan_.ring.ahead % plan_.stages.stages};
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, ring_.advance(at), ring_.advance(next)) {
      ring_.wait(at);
      if (place.rank < kWarpSize) barrier(kFree, next).arrive_as_warp();
      const Share<Config, Job> share = share_at(at, place);
      const Partial partial = sum_slice(share);
      const GroupLanes lanes(plan_.tiling, share.slice);
      if (lanes.leads) exchange_.post(partials_of(share.slice.first_row + lanes.index()) + first_.slice, partial);
      barrier(kSummed, at).arrive_as_warp();
    }
  }

  NORMA_DEVICE void write_slices() const {
    const ThreadPlace place(plan_.tiling, threadIdx.x - plan_.tiling.threads);
    RingCursor at;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, ring_.advance(at)) {
      barrier(kReady, at).wait(at.parity);
      ring_.wait(at);  // which is long past, but lets this thread see the copies
      write_share(share_at(at, place));
      barrier(kFree, at).arrive_as_warp();
    }
  }

  NORMA_DEVICE void look_after(RingCursor at) {
#pragma unroll 1
    for (int step = at.stage; step < steps_; step += plan_.stages.stages, at.parity ^= 1) {
      if (step >= plan_.ring.ahead) fill(at, step, false);
      barrier(kSummed, at).wait(at.parity);
      complete_groups(at);
      barrier(kReady, at).arrive_as_warp();
    }
  }

  /// The tables are loaded while the stage is still in use, unless the copies can start at once.
  NORMA_DEVICE void fill(RingCursor at, int step, bool is_free) {
    const int lane = threadIdx.x % kWarpSize;
    const LocatedSlice slice =
        locate<Config>(params_, {first_.group_batch + step * plan_.ring.tile_stride, first_.slice});
    const Tables<Config> tables = tables_at(at);
    if (is_free) start_copies(at, slice);
    if (lane == 0) tables.slice() = slice;
    tables.load(params_, slice, lane, kWarpSize);
    if (!is_free) {
      barrier(kFree, at).wait(at.parity);
      start_copies(at, slice);
    }
    ring_.commit(at);
  }

  NORMA_DEVICE void start_copies(RingCursor at, const Slice& slice) {
    const int lane = threadIdx.x % kWarpSize;
    if (plan_.stages.copies != Copies::bulk) {
      copy_packs<In>(params_, slice, ring_.stage(at), lane, kWarpSize);
      return barrier(kFull, at).expect_own_copies();
    }
    const int64_t pitch = params_.job.all_channels();
    const int together = slice.columns == pitch ? slice.positions : 1;  // positions that are contiguous
#pragma unroll 1
    for (int position = lane * together; position < slice.positions; position += kWarpSize * together) {
      each_input<In>(params_, [&](const In* tensor, int within) {
        ring_.copy(at, within + position * plan_.tiling.packs * kPackBytes, tensor + slice.offset + position * pitch,
                   together * slice.columns * static_cast<int>(sizeof(In)), 0, 1);
      });
    }
  }

  /// Each block of a tile merges the partial sums of a few groups, and then gets all the others' results. If each
  /// merged them all, the blocks would read more partial sums than elements.
  NORMA_DEVICE void complete_groups(RingCursor at) const {
    const Tables<Config> tables = tables_at(at);
    const Slice slice = tables.slice();
    const int slices = static_cast<int>(plan_.slices), lane = threadIdx.x % kWarpSize;
    const int inputs_bytes = plan_.shared_memory.tensor_bytes * (kIsBackward<Job> ? 2 : 1);
    auto* collected = reinterpret_cast<Partial*>(ring_.stage(at) + inputs_bytes);

    const int first = static_cast<int>(first_.slice) * plan_.ring.merged_groups;
    const int count = min(plan_.ring.merged_groups, slice.groups - first);
    if (count > 0) exchange_.collect_as_warp(partials_of(slice.first_row + first), count * slices, collected);
    ThreadGroup lanes(plan_.ring.lanes_per_merge);
    const int at_once = kWarpSize >> (__ffs(lanes.size()) - 1);
#pragma unroll 1
    for (int done = 0; done < count; done += at_once) {
      const int group = done + (lanes.index() & (at_once - 1));
      const Partial whole =
          merge<Config::kCentred, Acc>(collected + min(group, count - 1) * slices, slices, lanes, params_.job);
      if (group < count && lanes.rank() == 0) exchange_.post(total_of(slice.first_row + first + group), whole);
    }

    exchange_.collect_as_warp(total_of(slice.first_row), slice.groups, collected);
#pragma unroll 1
    for (int group = lane; group < slice.groups; group += kWarpSize) {
      finish_group(params_, slice, tables, group, collected[group], first_.slice == 0);
    }
  }

  const ColumnParams<Job>& params_;
  const ColumnPlan& plan_;
  Ring ring_;
  Exchange exchange_;
  BlockTask first_;
  int steps_;
};

template <class Config, class Job>
__global__ void __launch_bounds__(kMaxRingThreads, 1) column_ring(const __grid_constant__ ColumnParams<Job> params) {
  wait_for_earlier_kernels();
  ColumnPipeline<Config, Job>(params).run();
}

}  // namespace norma::gpu
