// The gradients of the parameters of a norm whose groups are columns. There is a parameter for each group, for each
// channel, or, if the norm is modulated, for each channel of each sample.
#pragma once

#include "core/cpu/norm/column_layout.hpp"

namespace norma::cpu {

/// Σdy·x̂ and Σdy of each parameter's part of each tile. They make the parameters' gradients, and with the weights, the
/// sums of the groups.
template <class A>
class ColumnPartials {
 public:
  ColumnPartials(const NormBackward& job, const ColumnLayout& layout);

  /// Where those of a tile's first parameter go. Only a centred norm has Σdy.
  A* weighted(const ColumnTile& tile) const { return weighted_.at(first_of(tile)); }
  A* plain(const ColumnTile& tile) const { return plain_.at(first_of(tile)); }
  /// Σg and Σg·x̂, with g = dy·γ and the sample's γ.
  GradSums<double> of_group(int64_t sample, int64_t group, const A* weight) const;
  /// Writes the job's gradients.
  void finish() const;

 private:
  int64_t first_of(int64_t sample, int64_t part) const { return (sample * parts_ + part) * count_; }
  int64_t first_of(const ColumnTile& tile) const {
    return job_.weight_per_group ? first_of(tile.panel.sample, tile.index) + tile.panel.first_group
                                 : first_of(tile.panel.sample, tile.band) + tile.column;
  }

  const NormBackward& job_;
  int64_t parts_, count_;  // they are [sample, part, parameter]
  PartialGradient<A> weighted_, plain_;
};

}  // namespace norma::cpu
