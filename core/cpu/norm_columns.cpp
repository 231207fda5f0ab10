// Norms whose groups are columns. The tensor is cut into tiles, and vectors run along a tile's columns. Each column
// of each tile gives a part; a group's parts are merged in order, and the result is applied to each tile.
#include <algorithm>

#include "core/cpu/norm_support.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/norm_columns.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/norm_span-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTileHeight = 128;  // positions; few enough for a chain of f32 sums, and for the L2 cache

int64_t bands_of(const Norm& norm) { return ceil_div(norm.positions, kTileHeight); }

struct Tile {
  const Norm& norm;
  int64_t sample, band, column, columns;

  int64_t first_position() const { return band * kTileHeight; }
  int64_t last_position() const { return std::min(norm.positions, first_position() + kTileHeight); }
  int64_t offset(int64_t position) const { return (sample * norm.positions + position) * norm.all_channels() + column; }
  int64_t row_of(int64_t i) const { return sample * norm.groups + (column + i) / norm.channels; }
  bool is_padded(int64_t position) const {
    return norm.padding != nullptr && norm.padding[sample * norm.positions + position] != 0;
  }
};

template <class Visit>
void each_tile(const Norm& norm, Visit visit) {
  const int64_t across = ceil_div(norm.all_channels(), kSpan);
  const int64_t bands = bands_of(norm);
  parallel_for(norm.samples * bands * across, norm.rows() * norm.width() * 8,
               [&](int64_t first, int64_t last) HWY_ATTR {
                 for (int64_t task = first; task < last; ++task) {
                   const int64_t column = task % across * kSpan;
                   visit(Tile{norm, task / across / bands, task / across % bands, column,
                              std::min(kSpan, norm.all_channels() - column)});
                 }
               });
}

template <class Visit>
void each_group(const Norm& norm, Visit visit) {
  parallel_for(norm.rows(), norm.rows() * norm.channels * bands_of(norm) * 64,
               [&](int64_t first, int64_t last) HWY_ATTR {
                 for (int64_t row = first; row < last; ++row) visit(row);
               });
}

/// One column of a tile as a source for measure(). The vector loops have answered the usual questions already;
/// hard input is read again, element by element.
template <class A>
struct ColumnSource {
  const Tile& tile;
  Array first;
  Pair<A> usual_total;
  A usual_centre;
  Pair<A> usual_deviations;

  Pair<A> total(A scale) const { return scale == 1 ? usual_total : Pair<A>{read(scale, 0).first, usual_total.second}; }
  Pair<A> deviations(A scale, A centre) const {
    return scale == 1 && centre == usual_centre ? usual_deviations : read(scale, centre);
  }
  static bool any(bool flag) { return flag; }

  Pair<A> read(A scale, A centre) const {
    Pair<A> sums{0, 0};
    for (int64_t position = tile.first_position(); position < tile.last_position(); ++position) {
      if (tile.is_padded(position)) continue;
      const A deviation = first.load<A>(tile.offset(position)) * scale - centre;
      sums = {sums.first + deviation, sums.second + deviation * deviation};
    }
    return sums;
  }
};

/// `parts` is [sample, column, band], so that a group's are contiguous.
template <class A, bool Centred>
void measure_tile(const Tile& tile, const NormForward& job, Moments<A>* parts) {
  Buffer<A> buffer, totals{}, centres{}, sums{}, squares{};
  const auto each_valid_row = [&](auto visit) HWY_ATTR {
    for (int64_t position = tile.first_position(); position < tile.last_position(); ++position) {
      if (!tile.is_padded(position)) {
        visit(widen(elements(job.x, job.x_dtype, tile.offset(position)), tile.columns, buffer.data()));
      }
    }
  };
  A count = 0;
  if constexpr (Centred) {
    each_valid_row([&](const A* x) HWY_ATTR {
      ++count;
      for (int64_t i = 0; i < tile.columns; ++i) totals[i] += x[i];
    });
    for (int64_t i = 0; count > 0 && i < tile.columns; ++i) centres[i] = totals[i] * reciprocal(count);
  }
  each_valid_row([&](const A* x) HWY_ATTR {
    each<A>(tile.columns, [&](auto d, int64_t i) HWY_ATTR {
      const auto deviation = hn::Sub(load(d, x, i), hn::LoadU(d, &centres[i]));
      if constexpr (Centred) hn::StoreU(hn::Add(deviation, hn::LoadU(d, &sums[i])), d, &sums[i]);
      hn::StoreU(hn::MulAdd(deviation, deviation, hn::LoadU(d, &squares[i])), d, &squares[i]);
    });
  });
  for (int64_t i = 0; i < tile.columns; ++i) {
    const ColumnSource<A> source{
        tile, elements(job.x, job.x_dtype, i), {totals[i], count}, centres[i], {sums[i], squares[i]}};
    parts[(tile.sample * job.all_channels() + tile.column + i) * bands_of(job) + tile.band] =
        measure<A, Centred>(source, job);
  }
}

/// The statistics and parameters of a tile's columns.
template <class A, bool Centred>
class Coefficients {
 public:
  Coefficients(const Tile& tile, const void* stats, const WideParameters<A>& parameters)
      : tile_(tile),
        weight_(parameters.weight() + tile.column),
        bias_(Centred ? parameters.bias() + tile.column : nullptr) {
    all_padded_.fill(1);
    for (int64_t i = 0; i < tile.columns; ++i) {
      const auto column = Stats<A, Centred>::load(stats, tile.row_of(i), tile.norm);
      scale_[i] = column.scale;
      centre_[i] = column.centre;
      residue_[i] = column.residue;
      r_[i] = column.r;
      empty_sample_ = Centred && column.count == 0;
    }
  }

  Span<A, Centred, const A*, const A*> span(int64_t position) const {
    return {tile_.norm,   tile_.columns, {scale_.data(), centre_.data(), residue_.data(), r_.data()},
            weight_,      bias_,         tile_.is_padded(position) ? all_padded_.data() : nullptr,
            empty_sample_};
  }

 private:
  Buffer<A> scale_, centre_, residue_, r_;
  Buffer<std::uint8_t> all_padded_;
  const Tile& tile_;
  const A *weight_, *bias_;
  bool empty_sample_ = false;
};

template <class A>
WideParameters<A> column_parameters(const Norm& norm) {
  const int64_t repeat = norm.weight_per_group ? norm.channels : 1;
  return {norm, norm.all_channels() / repeat, repeat};
}

template <class A, bool Centred>
void run_forward(const NormForward& job) {
  const int64_t group_parts = job.channels * bands_of(job);
  const Scratch<Moments<A>> parts(job.rows() * group_parts);
  each_tile(job, [&](const Tile& tile) HWY_ATTR { measure_tile<A, Centred>(tile, job, parts.data()); });
  each_group(job, [&](int64_t row) HWY_ATTR {
    merge_parts<A, Centred>(parts.data() + row * group_parts, group_parts, job).save(job.stats, row, job);
  });

  const WideParameters<A> parameters = column_parameters<A>(job);
  each_tile(job, [&](const Tile& tile) HWY_ATTR {
    const Coefficients<A, Centred> coefficients(tile, job.stats, parameters);
    Buffer<A> buffer;
    for (int64_t position = tile.first_position(); position < tile.last_position(); ++position) {
      const Array target = elements(job.y, job.y_dtype, tile.offset(position));
      A* y = place_for(target, buffer.data());
      coefficients.span(position).forward(
          widen(elements(job.x, job.x_dtype, tile.offset(position)), tile.columns, buffer.data()), y);
      narrow(y, tile.columns, target);
    }
  });
}

/// Calls visit(position, span, terms) for each position of a tile.
template <class A, bool Centred, class Visit>
void each_backward_span(const Tile& tile, const NormBackward& job, const WideParameters<A>& parameters, Visit visit) {
  const Coefficients<A, Centred> coefficients(tile, job.stats, parameters);
  Buffer<A> x_buffer, dy_buffer;
  for (int64_t position = tile.first_position(); position < tile.last_position(); ++position) {
    const A* x = widen(elements(job.x, job.x_dtype, tile.offset(position)), tile.columns, x_buffer.data());
    const A* dy = widen(elements(job.dy, job.y_dtype, tile.offset(position)), tile.columns, dy_buffer.data());
    const auto span = coefficients.span(position);
    visit(position, span, span.prepare(x, dy, false, x_buffer.data(), dy_buffer.data()));
  }
}

template <class A, bool Centred>
void run_backward(const NormBackward& job) {
  const WideParameters<A> parameters = column_parameters<A>(job);
  const int64_t width = job.all_channels();
  const int64_t bands = bands_of(job);
  // Σdy·x̂ and Σdy as [sample, band, column]. They make the parameters' gradients, and with the weight, the groups'
  // sums.
  const Scratch<A> weighted(job.samples * bands * width);
  const Scratch<A> plain(job.samples * bands * width);
  each_tile(job, [&](const Tile& tile) HWY_ATTR {
    const int64_t first = (tile.sample * bands + tile.band) * width + tile.column;
    std::fill_n(weighted.data() + first, tile.columns, 0);
    std::fill_n(plain.data() + first, tile.columns, 0);
    each_backward_span<A, Centred>(tile, job, parameters,
                                   [&](int64_t /*position*/, const auto& span, auto terms)
                                       HWY_ATTR { span.sums(terms, weighted.data() + first, plain.data() + first); });
  });
  const int64_t run = job.weight_per_group ? job.channels : 1;
  sum_partials(weighted.data(), job.samples * bands, width / run, run, job.dweight);
  sum_partials(plain.data(), job.samples * bands, width / run, run, job.dbias);
  if (job.dx == nullptr) return;

  const Scratch<Pair<A>> projections(job.rows());
  each_group(job, [&](int64_t row) HWY_ATTR {
    const int64_t column = row % job.groups * job.channels;
    Pair<double> sums{0, 0};
    for (int64_t band = 0; band < bands; ++band) {
      const int64_t first = (row / job.groups * bands + band) * width;
      for (int64_t i = column; i < column + job.channels; ++i) {
        sums.first += plain.data()[first + i] * parameters.weight()[i];
        sums.second += weighted.data()[first + i] * parameters.weight()[i];
      }
    }
    projections.data()[row] =
        Stats<A, Centred>::load(job.stats, row, job).projection({A(sums.first), A(sums.second)}, job);
  });

  each_tile(job, [&](const Tile& tile) HWY_ATTR {
    Buffer<A> first, second, buffer;
    for (int64_t i = 0; i < tile.columns; ++i) {
      first[i] = projections.data()[tile.row_of(i)].first;
      second[i] = projections.data()[tile.row_of(i)].second;
    }
    each_backward_span<A, Centred>(tile, job, parameters, [&](int64_t position, const auto& span, auto terms) HWY_ATTR {
      const Array target = elements(job.dx, job.x_dtype, tile.offset(position));
      A* dx = place_for(target, buffer.data());
      span.backward(terms, {first.data(), second.data()}, dx);
      narrow(dx, tile.columns, target);
    });
  });
}

}  // namespace

void forward_columns(const NormForward& job) {
  with_variant(job, [&]<class A>(A /*type*/, auto centred) { run_forward<A, centred()>(job); });
}

void backward_columns(const NormBackward& job) {
  with_variant(job, [&]<class A>(A /*type*/, auto centred) { run_backward<A, centred()>(job); });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace norma::cpu {

HWY_EXPORT(forward_columns);
HWY_EXPORT(backward_columns);

void forward_columns(const NormForward& job) { HWY_DYNAMIC_DISPATCH(forward_columns)(job); }
void backward_columns(const NormBackward& job) { HWY_DYNAMIC_DISPATCH(backward_columns)(job); }

}  // namespace norma::cpu
#endif
