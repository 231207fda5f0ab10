#include "core/cpu/norm/column_layout.hpp"

#include <algorithm>

namespace norma::cpu {
namespace {

/// Memory is fastest in long runs, but each column of a centred norm has more coefficients for the L1 cache to hold.
int64_t widest_strip(const Norm& norm) { return norm.centred ? kLongestStrip / 2 : kLongestStrip; }

}  // namespace

ColumnLayout::ColumnLayout(const Norm& norm, int inputs)
    : norm_(norm),
      panel_groups_(even_share(norm.groups, std::max<int64_t>(widest_strip(norm) / norm.channels, 1))),
      panels_(ceil_div(norm.groups, panel_groups_)),
      strip_channels_(even_share(norm.channels, widest_strip(norm))),
      strips_(ceil_div(norm.channels, strip_channels_)),
      band_positions_(even_share(norm.positions, kTallestBand)),
      bands_(ceil_div(norm.positions, band_positions_)),
      cuts_{.blocks = norm.samples * panels_,
            .chain = 1,
            .tiles = bands_ * strips_,
            .groups = panel_groups_,
            .block_bytes = panel_groups_ * norm.width() * size_of(norm.x_dtype) * inputs} {}

Panel ColumnLayout::panel(BlockTask block) const {
  const int64_t first_group = block.index % panels_ * panel_groups_;
  return {block.index / panels_, first_group, std::min(panel_groups_, norm_.groups - first_group)};
}

ColumnTile ColumnLayout::tile(BlockTask block, int64_t index) const {
  const Panel own = panel(block);
  const int64_t band = index / strips_, within = index % strips_ * strip_channels_;
  const int64_t group_columns = std::min(strip_channels_, norm_.channels - within);
  const int64_t columns = own.groups * group_columns;
  return {norm_,
          own,
          index,
          band,
          band * band_positions_,
          std::min(norm_.positions, (band + 1) * band_positions_),
          own.first_group * norm_.channels + within,
          columns,
          group_columns,
          ceil_div(kAheadBytes, columns * size_of(norm_.x_dtype)) * norm_.all_channels()};
}

}  // namespace norma::cpu
