// Norms whose groups are columns. Vectors run along a tile's columns. Each column of each tile is reduced to partial
// sums, a group's partial sums are merged in order, and the result is applied to each tile.
#include <algorithm>
#include <array>
#include <numeric>

#include "core/cpu/norm/column_partials.hpp"
#include "core/cpu/norm/elements.hpp"
#include "core/cpu/norm/strip.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

/// Σd and Σd² of each column of a tile, for d = x - centre. A group's centre is its mean over a sample of the
/// positions.
template <class T, bool Centred>
struct ColumnSums {
  using A = Wide<T>;

  ColumnSums(const ColumnTile& tile, Elements<T>& x) {
    for (int64_t position = tile.first_position; position < tile.last_position; ++position) {
      if (!tile.is_padded(position)) offsets[positions++] = tile.offset(position);
    }
    std::fill_n(squares.data(), tile.columns, 0);
    if constexpr (Centred) {
      for (Buffer<A>* buffer : {&centres, &sums}) std::fill_n(buffer->data(), tile.columns, 0);
      // The step is odd, so that the sample of an image is not all in one of its columns.
      const A factor = A(positions) / std::max<A>(add_positions(tile, x, positions / 32 | 1), 1);
      const A share = positions > 0 ? reciprocal(A(positions * tile.group_columns)) : 0;
      for (int64_t member = 0; member < tile.panel.groups; ++member) {
        totals[member] = of_group(tile, member).sum * factor;
        // As compute_moments() will find it.
        std::fill_n(&centres[member * tile.group_columns], tile.group_columns, totals[member] * share);
      }
      for (Buffer<A>* buffer : {&sums, &squares}) std::fill_n(buffer->data(), tile.columns, 0);
    }
    add_positions(tile, x, 1);
  }

  DeviationSums<A> of_group(const ColumnTile& tile, int64_t member) const {
    const int64_t first = member * tile.group_columns;
    return accumulate<DeviationSums, A, kPacked>(
        tile.group_columns, Upcoming<0>{},
        [&](auto p, int64_t i, auto fresh, [[maybe_unused]] auto& sum, auto& square) NORMA_IN_LOOP {
          if constexpr (Centred) add_to(sum, fresh(p.load(&sums[first + i])));
          add_to(square, fresh(p.load(&squares[first + i])));
        });
  }

  /// Adds every `step`-th valid position, and returns how many that is.
  HWY_NOINLINE HWY_FLATTEN A add_positions(const ColumnTile& tile, Elements<T>& x, int64_t step) {
    const int64_t count = ceil_div(positions, step);
    // A core reads several distant streams faster than one. Input that may need x's one buffer goes singly.
    constexpr int kStreams = kHalfVectors ? 4 : 1;
    const int64_t gap = count / kStreams;
    for (int64_t k = 0; k < gap; ++k) add_together<kStreams>(tile, x, k, gap, step);
    for (int64_t k = gap * kStreams; k < count; ++k) add_together<1>(tile, x, k, 0, step);
    return A(count);
  }

  /// Of every `step`-th valid position, adds number `start`, number `start + gap`, and so on.
  template <int Count>
  void add_together(const ColumnTile& tile, Elements<T>& x, int64_t start, int64_t gap, int64_t step) {
    std::array<const T*, Count> values;
    Upcoming<Count> later{{}, x.element_bytes()};
    for (int k = 0; k < Count; ++k) {
      const int64_t offset = offsets[(start + k * gap) * step];
      values[k] = x.read(offset, tile.columns);
      later.addresses[k] = x.address(offset + step * tile.ahead);
    }
    accumulate<DeviationSums, T, 1>(
        tile.columns, later, [&](auto p, int64_t i, auto fresh, auto& /*first*/, auto& /*second*/) NORMA_IN_LOOP {
          auto sum = Centred ? p.load(&sums[i]) : p.all(0), square = p.load(&squares[i]);
#pragma GCC unroll 4
          for (const T* from : values) {
            const auto deviation = fresh(Centred ? p.load(from + i) - p.load(&centres[i]) : p.load(from + i));
            sum = sum + deviation;
            square = mul_add(deviation, deviation, square);
          }
          if constexpr (Centred) sum.store(&sums[i]);
          square.store(&squares[i]);
        });
  }

  Buffer<A> centres, sums, squares;
  Buffer<A> totals;                           // an estimate for each group
  int64_t positions = 0;                      // that are valid
  std::array<int64_t, kTallestBand> offsets;  // of those positions
};

/// Σd and Σd² of a group's part of a tile, element by element.
template <class A>
HWY_NOINLINE DeviationSums<A> read_again(const ColumnTile& tile, const void* x, int64_t member, A scale, A centre) {
  const Array elements{const_cast<void*>(x), tile.norm.x_dtype};
  DeviationSums<double> sums{0, 0};
  for (int64_t position = tile.first_position; position < tile.last_position; ++position) {
    if (tile.is_padded(position)) continue;
    const int64_t first = tile.offset(position) + member * tile.group_columns;
    for (int64_t i = first; i < first + tile.group_columns; ++i) {
      const A deviation = elements.load_float<A>(i) * scale - centre;
      sums = {sums.sum + deviation, sums.squares + deviation * deviation};
    }
  }
  return convert_fields<A>(sums);
}

/// A group's part of a tile as a source for compute_moments(). The vector loops have answered the usual questions
/// already; hard input is read again.
template <class T, bool Centred>
struct ColumnSource {
  using A = Wide<T>;

  const ColumnTile& tile;
  const void* x;
  const ColumnSums<T, Centred>& usual;
  int64_t member;

  SumAndCount<A> total(A scale) const {
    return {scale == 1 ? usual.totals[member] : read_again<A>(tile, x, member, scale, 0).sum,
            A(usual.positions * tile.group_columns)};
  }
  DeviationSums<A> deviations(A scale, A centre) const {
    const bool answered = scale == 1 && (!Centred || centre == usual.centres[member * tile.group_columns]);
    return answered ? usual.of_group(tile, member) : read_again(tile, x, member, scale, centre);
  }
  static bool any(bool flag) { return flag; }
};

/// The statistics and parameters of a tile's columns.
template <class A, bool Centred>
class Coefficients {
 public:
  HWY_NOINLINE Coefficients(const ColumnLayout& layout, const ColumnTile& tile, const void* stats,
                            const WideParameters<A>& parameters)
      : tile_(tile),
        weight_(spread(parameters.weight(tile.panel.sample), weights_)),
        bias_(Centred ? spread(parameters.bias(tile.panel.sample), biases_) : nullptr) {
    if (tile.norm.padding != nullptr) std::fill_n(all_padded_.data(), tile.columns, 1);
    for (int64_t member = 0; member < tile.panel.groups; ++member) {
      const auto group = Stats<A, Centred>::load(stats, layout.row(tile.panel, member), tile.norm);
      const Normaliser<A> normaliser = normaliser_of(group);
      for (int64_t i = member * tile.group_columns; i < (member + 1) * tile.group_columns; ++i) {
        scale_[i] = normaliser.scale;
        minus_centre_[i] = normaliser.minus_centre;
        r_[i] = normaliser.r;
        shift_[i] = normaliser.shift;
      }
      empty_sample_ = group.count == 0;
    }
  }

  template <class T, bool Plain>
  RowStrip<T, Centred, Plain, const A*, const A*> strip(int64_t position) const {
    return {tile_.columns,
            {scale_.data(), minus_centre_.data(), r_.data(), shift_.data()},
            weight_,
            bias_,
            {tile_.is_padded(position) ? all_padded_.data() : nullptr, tile_.norm.zero_padding, empty_sample_,
             tile_.norm.padding != nullptr, tile_.norm.silu, false, tile_.norm.relu}};
  }

 private:
  /// One of a sample's `parameters` for each column of the tile.
  const A* spread(const A* parameters, Buffer<A>& buffer) const {
    if (!tile_.norm.weight_per_group || tile_.norm.channels == 1) return parameters + tile_.column;
    for (int64_t member = 0; member < tile_.panel.groups; ++member) {
      std::fill_n(&buffer[member * tile_.group_columns], tile_.group_columns,
                  parameters[tile_.panel.first_group + member]);
    }
    return buffer.data();
  }

  Buffer<A> scale_, minus_centre_, r_, shift_, weights_, biases_;
  Buffer<std::uint8_t> all_padded_;
  const ColumnTile& tile_;
  const A *weight_, *bias_;
  bool empty_sample_ = false;
};

/// Whether a tile is part of one long channel of a BatchNorm. Its coefficients then stay in registers.
template <bool Centred>
bool is_uniform(const ColumnTile& tile) {
  return Centred && tile.norm.weight_per_group && tile.panel.groups == 1;
}

template <class T, bool Plain, class A = Wide<T>>
RowStrip<T, true, Plain, A, A> uniform_strip(const ColumnTile& tile, const void* stats,
                                             const WideParameters<A>& parameters) {
  const int64_t group = tile.panel.first_group;
  return {tile.columns,
          normaliser_of(Stats<A, true>::load(stats, tile.panel.sample * tile.norm.groups + group, tile.norm)),
          parameters.weight(tile.panel.sample)[group],
          parameters.bias(tile.panel.sample)[group],
          {.silu = tile.norm.silu, .relu = tile.norm.relu}};
}

/// The first pass of the forward kernels. A block's workspace holds its partial moments as [group, tile].
template <class T, bool Centred>
class Statistics : TwoPasses {
  using A = Wide<T>;

 public:
  explicit Statistics(const NormForward& job) : job_(job), layout_(job, 1) {}

  void operator()() const { run(layout_.cuts(), layout_.cuts().groups * group_partials() * sizeof(Moments<A>)); }

 protected:
  const NormForward& job_;
  ColumnLayout layout_;

 private:
  int64_t group_partials() const { return layout_.cuts().tiles; }

  HWY_FLATTEN void reduce(BlockTask block, int64_t index) const override {
    const ColumnTile tile = layout_.tile(block, index);
    Elements<T> x(job_.x, job_.x_dtype);
    const ColumnSums<T, Centred> sums(tile, x);
    auto* partials = static_cast<Moments<A>*>(block.workspace);
    for (int64_t member = 0; member < tile.panel.groups; ++member) {
      partials[member * group_partials() + index] =
          compute_moments<A, Centred>(ColumnSource<T, Centred>{tile, job_.x, sums, member}, job_);
    }
  }

  void merge(BlockTask block, int64_t first, int64_t last) const override {
    const Panel panel = layout_.panel(block);
    for (int64_t member = first; member < std::min(last, panel.groups); ++member) {
      merged_stats<A, Centred>(static_cast<Moments<A>*>(block.workspace) + member * group_partials(), group_partials(),
                               job_)
          .save(job_.stats, layout_.row(panel, member), job_);
    }
  }
};

template <class T, bool Centred, bool Plain>
class Forward final : public Statistics<T, Centred> {
  using A = Wide<T>;
  using Base = Statistics<T, Centred>;
  using Base::job_, Base::layout_;

 public:
  explicit Forward(const NormForward& job) : Base(job), parameters_(job, layout_.parameters(), 1) {}

 private:
  HWY_FLATTEN void apply(BlockTask block, int64_t index) const override {
    const ColumnTile tile = layout_.tile(block, index);
    const Coefficients<A, Centred> coefficients(layout_, tile, job_.stats, parameters_);
    Elements<T> x(job_.x, job_.x_dtype), y(job_.y, job_.y_dtype, bypasses_cache(job_));
    for (int64_t position = tile.first_position; position < tile.last_position; ++position) {
      const int64_t offset = tile.offset(position);
      y.write(offset, tile.columns, tile.columns, [&](Target<T> target) HWY_ATTR {
        coefficients.template strip<T, Plain>(position).forward(x.read(offset, tile.columns), target,
                                                                upcoming({offset + tile.ahead}, x));
      });
    }
  }

  WideParameters<A> parameters_;
};

/// Adds up the sums of a tile's columns that share a parameter.
template <class A>
HWY_NOINLINE void sum_by_parameter(const ColumnTile& tile, const A* columns, A* sums) {
  if (!tile.norm.weight_per_group || tile.group_columns == 1) {
    std::copy_n(columns, tile.columns, sums);
    return;
  }
  for (int64_t member = 0; member < tile.panel.groups; ++member) {
    const A* first = columns + member * tile.group_columns;
    sums[member] = A(std::accumulate(first, first + tile.group_columns, 0.0));
  }
}

/// A block's workspace holds its groups' negated DxTerms.
template <class T, bool Centred, bool Plain>
class Backward final : TwoPasses {
  using A = Wide<T>;

 public:
  explicit Backward(const NormBackward& job)
      : job_(job), layout_(job, 2), parameters_(job, layout_.parameters(), 1), partials_(job, layout_) {}

  void operator()() const {
    run(layout_.cuts(), layout_.cuts().groups * sizeof(DxTerms<A>));
    partials_.finish();
  }

 private:
  HWY_FLATTEN void reduce(BlockTask block, int64_t index) const override {
    const ColumnTile tile = layout_.tile(block, index);
    Elements<T> x(job_.x, job_.x_dtype), dy(job_.dy, job_.y_dtype);
    if (is_uniform<Centred>(tile)) {
      const auto strip = uniform_strip<T, Plain>(tile, job_.stats, parameters_);
      GradSums<A> sums{0, 0};
      for (int64_t position = tile.first_position; position < tile.last_position; ++position) {
        const int64_t offset = tile.offset(position);
        sums = add_fields(sums, strip.sums(x.read(offset, tile.columns), dy.read(offset, tile.columns), nullptr,
                                           nullptr, upcoming({offset + tile.ahead}, x, dy)));
      }
      *partials_.weighted(tile) = sums.g_x_hat;
      *partials_.plain(tile) = sums.g;
      return;
    }
    const Coefficients<A, Centred> coefficients(layout_, tile, job_.stats, parameters_);
    Buffer<A> weighted, plain;
    std::fill_n(weighted.data(), tile.columns, 0);
    if constexpr (Centred) std::fill_n(plain.data(), tile.columns, 0);
    for (int64_t position = tile.first_position; position < tile.last_position; ++position) {
      const int64_t offset = tile.offset(position);
      coefficients.template strip<T, Plain>(position).sums(x.read(offset, tile.columns), dy.read(offset, tile.columns),
                                                           weighted.data(), plain.data(),
                                                           upcoming({offset + tile.ahead}, x, dy));
    }
    sum_by_parameter(tile, weighted.data(), partials_.weighted(tile));
    if constexpr (Centred) sum_by_parameter(tile, plain.data(), partials_.plain(tile));
  }

  void merge(BlockTask block, int64_t first, int64_t last) const override {
    const Panel panel = layout_.panel(block);
    for (int64_t member = first; member < std::min(last, panel.groups); ++member) {
      const GradSums<double> sums =
          partials_.of_group(panel.sample, panel.first_group + member, parameters_.weight(panel.sample));
      static_cast<DxTerms<A>*>(block.workspace)[member] =
          negated_dx_terms<A, Centred>(sums, job_, layout_.row(panel, member));
    }
  }

  HWY_FLATTEN void apply(BlockTask block, int64_t index) const override {
    if (job_.dx == nullptr) return;
    const ColumnTile tile = layout_.tile(block, index);
    const auto* terms = static_cast<const DxTerms<A>*>(block.workspace);
    if (is_uniform<Centred>(tile)) {
      const auto strip = uniform_strip<T, Plain>(tile, job_.stats, parameters_);
      return write_dx(tile, *terms, [&](int64_t /*position*/) { return strip; });
    }
    const Coefficients<A, Centred> coefficients(layout_, tile, job_.stats, parameters_);
    DxTerms<Buffer<A>> negated;
    for (int64_t member = 0; member < tile.panel.groups; ++member) {
      std::fill_n(&negated.offset[member * tile.group_columns], tile.group_columns, terms[member].offset);
      std::fill_n(&negated.slope[member * tile.group_columns], tile.group_columns, terms[member].slope);
    }
    write_dx(tile, DxTerms<const A*>{negated.offset.data(), negated.slope.data()},
             [&](int64_t position) { return coefficients.template strip<T, Plain>(position); });
  }

  template <class Terms, class StripAt>
  void write_dx(const ColumnTile& tile, Terms negated, StripAt strip_at) const {
    Elements<T> x(job_.x, job_.x_dtype), dy(job_.dy, job_.y_dtype), dx(job_.dx, job_.x_dtype, bypasses_cache(job_));
    for (int64_t position = tile.first_position; position < tile.last_position; ++position) {
      const int64_t offset = tile.offset(position);
      dx.write(offset, tile.columns, tile.columns, [&](Target<T> target) HWY_ATTR {
        strip_at(position).backward(x.read(offset, tile.columns), dy.read(offset, tile.columns), negated, nullptr,
                                    target, upcoming({offset + tile.ahead}, x, dy));
      });
    }
  }

  const NormBackward& job_;
  ColumnLayout layout_;
  WideParameters<A> parameters_;
  ColumnPartials<A> partials_;
};

template <template <class, bool, bool> class Kernel, class Job>
void run_kernel(const Job& job) {
  with_variant(job, !job.has_mask_or_silu() && !job.relu, [&]<class T>(T /*type*/, auto centred, auto plain) {
    // Only a centred norm has extras here.
    Kernel<T, centred(), plain() || !centred()>{job}();
  });
}

}  // namespace

void forward_columns(const NormForward& job) { run_kernel<Forward>(job); }
void backward_columns(const NormBackward& job) { run_kernel<Backward>(job); }

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
