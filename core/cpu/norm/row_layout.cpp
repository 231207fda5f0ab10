#include "core/cpu/norm/row_layout.hpp"

namespace norma::cpu {
namespace {

constexpr int64_t kSharingRows = 4;

/// Short enough for each lane's chain of f32 sums, and for the L1 cache to hold the strip's parameters and their
/// gradients.
int64_t longest_strip(bool per_element, int64_t lanes) {
  return std::min(512 * lanes, per_element ? kLongestStrip / kSharingRows : kLongestStrip);
}

}  // namespace

RowLayout::RowLayout(const Norm& norm, int64_t lanes, int inputs, bool sums_parameters)
    : norm_(norm),
      per_element_(weight_per_element(norm)),
      strip_(longest_strip(per_element_, lanes)),
      pieces_(ceil_div(per_element_ ? norm.width() : norm.positions, strip_)),
      // The mask is as long as one channel.
      strip_channels_(norm.padding != nullptr ? 1 : std::max<int64_t>(strip_ / norm.positions, 1)),
      // Short rows come in batches so that the processor overlaps their sums, and long ones so that they share each
      // strip of the parameters while it is in the L1 cache.
      batch_(std::min(std::clamp<int64_t>(kLongestStrip / norm.width(), per_element_ ? kSharingRows : 1, 64),
                      per_element_ ? norm.samples : norm.rows())),
      cuts_{.blocks = ceil_div(norm.rows(), batch_),
            .chain = 1,
            .tiles = pieces_ * (per_element_ ? 1 : ceil_div(norm.channels, strip_channels_)),
            .groups = batch_,
            .block_bytes = batch_ * norm.width() * size_of(norm.x_dtype) * inputs} {
  if (!per_element_) return;
  // The blocks are [chunk, group, batch of the chunk's samples]. Blocks past the last sample are empty.
  const int64_t batches = ceil_div(norm.samples, batch_);
  chunks_ = batches;
  if (sums_parameters || !cuts_.cached()) {
    // Few enough samples for a chain of f32 sums, and enough to outweigh the chunk's partial gradients.
    chunks_ = ceil_div(batches, std::max<int64_t>(std::clamp<int64_t>(norm.samples / 16, 16, 256) / batch_, 1));
    cuts_.chain = ceil_div(batches, chunks_);
  }
  cuts_.blocks = chunks_ * norm.groups * cuts_.chain;
}

RowTile RowLayout::tile(BlockTask block, int64_t strip, Pass pass) const {
  const int64_t width = norm_.width();
  RowTile tile;
  if (per_element_) {
    const int64_t chain = block.index / cuts_.chain, link = block.index % cuts_.chain;
    const int64_t sample = (chain / norm_.groups * cuts_.chain + link) * batch_;
    tile.first_row = sample * norm_.groups + chain % norm_.groups;
    tile.row_step = norm_.groups;
    tile.rows = std::clamp<int64_t>(norm_.samples - sample, 0, batch_);
    tile.start = strip * strip_;
    tile.count = std::min(strip_, width - tile.start);
    tile.channels = 1;
    tile.partials = chain * width + tile.start;
    tile.opens_partials = link == 0;
  } else {
    tile.first_row = block.index * batch_;
    tile.row_step = 1;
    tile.rows = std::min(batch_, norm_.rows() - tile.first_row);
    tile.channel = strip / pieces_ * strip_channels_;
    tile.channels = std::min(strip_channels_, norm_.channels - tile.channel);
    tile.piece = strip % pieces_;
    tile.start = tile.channel * norm_.positions + tile.piece * strip_;
    tile.count = tile.channels * std::min(strip_, norm_.positions - tile.piece * strip_);
  }
  tile.adjacent = cuts_.tiles == 1 && tile.row_step == 1 ? tile.rows : 1;

  // In a run of whole blocks, each pass fetches half of the next one. Otherwise it fetches each row's next strip.
  tile.ahead_step = tile.row_step * width;
  if (!block.whole) {
    tile.first_ahead = {tile.first_row * width + tile.start + tile.count};
  } else if (tile.row_step == 1) {
    const int64_t done = batch_ * (tile.start + (pass == Pass::apply ? width : 0));
    tile.first_ahead = {(tile.first_row + batch_) * width + done / 2, true};
    tile.ahead_step = tile.count / 2;
  } else {
    const int64_t next_row = tile.first_row + (cuts_.chain > 1 ? batch_ * tile.row_step : 1);
    tile.first_ahead = {next_row * width + (tile.start + (pass == Pass::apply ? width : 0)) / 2, true};
  }
  // Past the end, a fetch may walk the page tables in vain.
  if (tile.first_ahead.offset >= norm_.rows() * width) tile.first_ahead.offset = tile.first_row * width;
  return tile;
}

}  // namespace norma::cpu
