// How the threads share a norm's two passes over its input.
#pragma once

#include <cstdint>

namespace norma::cpu {

/// A problem is cut into blocks, each of which holds whole groups, and a block into tiles. The cuts depend on the
/// shape alone, and so do the bits of the results.
struct Cuts {
  std::int64_t blocks;
  std::int64_t chain;        // consecutive blocks that add to the same partial sums, and so must come in order
  std::int64_t tiles;        // in a block
  std::int64_t groups;       // in a block, at most
  std::int64_t block_bytes;  // of input

  /// Whether a block is still in a cache for its second pass.
  bool cached() const { return block_bytes <= 8 << 20; }
};

struct BlockTask {
  std::int64_t index;
  void* workspace;
  bool whole;  // this thread does both passes, and then goes on to the next block
};

class TwoPasses {
 public:
  /// Each block gets `workspace_bytes` that last from its first reduce() to its last apply().
  void run(const Cuts& cuts, std::int64_t workspace_bytes) const;

 protected:
  ~TwoPasses() = default;

 private:
  /// Finds a tile's partial sums of its groups.
  virtual void reduce(BlockTask block, std::int64_t tile) const = 0;
  /// Merges the partial sums of the block's groups from `first` to below `last`. A short block ends before `last`.
  virtual void merge(BlockTask block, std::int64_t first, std::int64_t last) const = 0;
  /// Writes a tile of the result.
  virtual void apply(BlockTask block, std::int64_t tile) const = 0;

  void run_whole_blocks(const Cuts& cuts, std::int64_t workspace_bytes) const;
  void run_shared_blocks(const Cuts& cuts, std::int64_t workspace_bytes) const;
};

}  // namespace norma::cpu
