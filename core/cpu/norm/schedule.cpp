#include "core/cpu/norm/schedule.hpp"

#include <hwy/cache_control.h>

#include <algorithm>

#include "core/cpu/norm/support.hpp"

namespace norma::cpu {
namespace {

int64_t chains_of(const Cuts& cuts) { return ceil_div(cuts.blocks, cuts.chain); }
int64_t moved_bytes(const Cuts& cuts) { return 2 * cuts.blocks * cuts.block_bytes; }

}  // namespace

void TwoPasses::run(const Cuts& cuts, int64_t workspace_bytes) const {
  const bool balanced = shares_evenly(chains_of(cuts));
  workspace_bytes = round_up(workspace_bytes, kCacheLine);
  cuts.tiles == 1 || (balanced && cuts.cached()) ? run_whole_blocks(cuts, workspace_bytes)
                                                 : run_shared_blocks(cuts, workspace_bytes);
}

void TwoPasses::run_whole_blocks(const Cuts& cuts, int64_t workspace_bytes) const {
  parallel_for(chains_of(cuts), moved_bytes(cuts), [&](int64_t first, int64_t last) {
    const Scratch<char> workspace(workspace_bytes);
    for (int64_t index = first * cuts.chain; index < std::min(cuts.blocks, last * cuts.chain); ++index) {
      const BlockTask block{index, workspace.data(), true};
      for (int64_t tile = 0; tile < cuts.tiles; ++tile) reduce(block, tile);
      merge(block, 0, cuts.groups);
      for (int64_t tile = 0; tile < cuts.tiles; ++tile) apply(block, tile);
    }
    hwy::FlushStream();
  });
}

void TwoPasses::run_shared_blocks(const Cuts& cuts, int64_t workspace_bytes) const {
  const Scratch<char> workspaces(cuts.blocks * workspace_bytes);
  const auto block = [&](int64_t index) {
    return BlockTask{index, workspaces.data() + index * workspace_bytes, false};
  };
  const int64_t tasks = chains_of(cuts) * cuts.tiles;
  const auto run_tasks = [&](void (TwoPasses::*pass)(BlockTask, int64_t) const, int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const int64_t start = task / cuts.tiles * cuts.chain;
      for (int64_t index = start; index < std::min(cuts.blocks, start + cuts.chain); ++index) {
        (this->*pass)(block(index), task % cuts.tiles);
      }
    }
  };
  parallel_for(tasks, moved_bytes(cuts),
               [&](int64_t first, int64_t last) { run_tasks(&TwoPasses::reduce, first, last); });
  parallel_for(cuts.blocks * cuts.groups, 4 * cuts.blocks * workspace_bytes, [&](int64_t first, int64_t last) {
    for (int64_t index = first / cuts.groups; index * cuts.groups < last; ++index) {
      const int64_t start = index * cuts.groups;
      merge(block(index), std::max<int64_t>(first - start, 0), std::min(last - start, cuts.groups));
    }
  });
  // The second pass starts with what the cache still holds of the first. It goes back in strides that are long
  // enough for memory to be read forwards.
  constexpr int64_t kStrideBytes = 1 << 20;
  const int64_t stride = ceil_div(kStrideBytes * cuts.tiles, cuts.chain * cuts.block_bytes);
  parallel_for(tasks, moved_bytes(cuts), [&](int64_t first, int64_t last) {
    for (; last > first; last -= stride) run_tasks(&TwoPasses::apply, std::max(first, last - stride), last);
    hwy::FlushStream();
  });
}

}  // namespace norma::cpu
