// How groups that are contiguous rows are cut: a block is a batch of rows, and a tile is the same strip of each.
#pragma once

#include <algorithm>

#include "core/cpu/norm/schedule.hpp"
#include "core/cpu/norm/support.hpp"

namespace norma::cpu {

struct RowTile {
  int64_t first_row, row_step, rows;
  int64_t adjacent;      // rows at a time whose strips follow each other in memory
  int64_t start, count;  // of the strip, in its row
  // With one weight for each channel, a strip is whole channels, or one piece of a channel.
  int64_t channel = 0, channels, piece = 0;
  int64_t partials = 0;  // with a weight for each element: the strip's place in the partial gradients
  bool opens_partials = false;
  // Where the first row's loop fetches ahead, and how much further each next row's does.
  Ahead first_ahead;
  int64_t ahead_step;

  int64_t row(int64_t member) const { return first_row + member * row_step; }
  Ahead ahead(int64_t member, int64_t within = 0) const {
    return {first_ahead.offset + member * ahead_step + (first_ahead.half_pace ? within / 2 : within),
            first_ahead.half_pace};
  }
};

enum class Pass { reduce, apply };

class RowLayout {
 public:
  /// `lanes` are a vector's, and `inputs` counts the tensors of x's size that are read.
  RowLayout(const Norm& norm, int64_t lanes, int inputs, bool sums_parameters);

  /// Whether the loops get a weight for each element, or one for each channel.
  static bool weight_per_element(const Norm& norm) {
    // Repeating each weight over its positions pays only if many samples use the copy.
    return norm.channels > 1 && norm.positions < std::clamp<int64_t>(4 * norm.samples, 16, 128);
  }

  const Cuts& cuts() const { return cuts_; }
  RowTile tile(BlockTask block, int64_t strip, Pass pass) const;

  /// With a weight for each element, partial gradients are [chunk, group, element], and otherwise [row, channel,
  /// piece].
  template <class A>
  PartialGradient<A> partial_gradient(Array gradient) const {
    return {gradient, per_element_ ? chunks_ : norm_.samples, norm_.all_channels(),
            per_element_ ? norm_.positions : pieces_};
  }
  int64_t pieces() const { return pieces_; }

 private:
  const Norm& norm_;
  bool per_element_;
  int64_t strip_, pieces_, strip_channels_;
  int64_t batch_;       // rows in a block
  int64_t chunks_ = 1;  // of samples that add to the same partial gradients
  Cuts cuts_;
};

}  // namespace norma::cpu
