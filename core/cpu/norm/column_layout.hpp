// How groups that are columns are cut: a block is a panel of neighbouring groups of one sample, and a tile is a band
// of its positions by a strip of its columns. Only a panel of one wide group has several strips.
#pragma once

#include "core/cpu/norm/schedule.hpp"
#include "core/cpu/norm/support.hpp"

namespace norma::cpu {

inline constexpr int64_t kTallestBand = 256;  // positions; few enough for a chain of f32 sums

struct Panel {
  int64_t sample, first_group, groups;
};

struct ColumnTile {
  const Norm& norm;
  Panel panel;
  int64_t index;  // in the panel
  int64_t band, first_position, last_position;
  int64_t column, columns;  // among all of a position's
  int64_t group_columns;    // that each of the panel's groups has in this tile
  int64_t ahead;            // from a position to the one that is fetched meanwhile, in elements

  int64_t offset(int64_t position) const {
    return (panel.sample * norm.positions + position) * norm.all_channels() + column;
  }
  bool is_padded(int64_t position) const {
    return norm.padding != nullptr && norm.padding[panel.sample * norm.positions + position] != 0;
  }
};

class ColumnLayout {
 public:
  /// `inputs` counts the tensors of x's size that are read.
  ColumnLayout(const Norm& norm, int inputs);

  const Cuts& cuts() const { return cuts_; }
  int64_t bands() const { return bands_; }
  int64_t parameters() const { return norm_.weight_per_group ? norm_.groups : norm_.all_channels(); }
  Panel panel(BlockTask block) const;
  ColumnTile tile(BlockTask block, int64_t index) const;
  /// The index of a panel's group among all samples' groups.
  int64_t row(const Panel& panel, int64_t member) const {
    return panel.sample * norm_.groups + panel.first_group + member;
  }

 private:
  const Norm& norm_;
  int64_t panel_groups_, panels_;
  int64_t strip_channels_, strips_;
  int64_t band_positions_, bands_;
  Cuts cuts_;
};

}  // namespace norma::cpu
