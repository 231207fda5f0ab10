// Norms whose groups are contiguous rows. Each strip of a row is reduced to partial sums, those are merged in order,
// and the result is applied to each strip.
#include <algorithm>
#include <utility>

#include "core/backend/fault.hpp"
#include "core/cpu/norm/elements.hpp"
#include "core/cpu/norm/row_layout.hpp"
#include "core/cpu/norm/short_rows.hpp"
#include "core/cpu/norm/strip.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

int64_t count_padded(const std::uint8_t* mask, int64_t count) {
  const hn::ScalableTag<std::uint8_t> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t padded = 0, i = 0;
  for (; i + lanes <= count; i += lanes) {
    padded += lanes - static_cast<int64_t>(hn::CountTrue(d, hn::Eq(hn::LoadU(d, mask + i), hn::Zero(d))));
  }
  for (; i < count; ++i) padded += mask[i] != 0 ? 1 : 0;
  return padded;
}

/// The padding of a row's strip. A strip that crosses channels has its mask laid out in `buffer`.
HWY_NOINLINE Padding find_padding(const Norm& norm, const RowTile& tile, int64_t row, Buffer<std::uint8_t>& buffer) {
  const std::uint8_t* sample = norm.padding + row / norm.groups * norm.positions;
  int64_t position = tile.start % norm.positions;
  const std::uint8_t* mask = sample + position;
  if (position + tile.count > norm.positions) {
    for (int64_t i = 0; i < tile.count; ++i) {
      buffer[i] = sample[position];
      position = position + 1 < norm.positions ? position + 1 : 0;
    }
    mask = buffer.data();
  }
  const int64_t count = count_padded(mask, tile.count);
  return {count > 0 ? mask : nullptr, count};
}

template <bool MayBeMasked>
HWY_INLINE Padding padding_of(const Norm& norm, const RowTile& tile, int64_t row, Buffer<std::uint8_t>& buffer) {
  return MayBeMasked && norm.padding != nullptr ? find_padding(norm, tile, row, buffer) : Padding{};
}

/// The two passes over a RowLayout, with one Partial for each strip of a row.
template <class Partial>
class RowPasses : TwoPasses {
 public:
  void operator()() const { run(layout_.cuts(), layout_.cuts().groups * layout_.cuts().tiles * sizeof(Partial)); }

 protected:
  explicit RowPasses(const RowLayout& layout) : layout_(layout) {}

  /// Those of one row, in its block's workspace.
  HWY_INLINE Partial* partials(BlockTask block, int64_t member) const {
    return static_cast<Partial*>(block.workspace) + member * layout_.cuts().tiles;
  }

  RowLayout layout_;
};

/// Gives each stretch of a row its statistics, parameters and mask.
template <class T, bool Centred, bool Plain, bool PerElement>
class Stretches {
  using A = Wide<T>;
  using Strip = RowStrip<T, Centred, Plain, A, std::conditional_t<PerElement, const A*, A>>;

 public:
  Stretches(const Norm& norm, const void* stats, bool from_output)
      : parameters_(norm, norm.all_channels(), PerElement ? norm.positions : 1),
        norm_(norm),
        stats_(stats),
        from_output_(from_output) {
    if (!from_output) return;
    // The backward pass would divide by a weight of zero.
    const A* weight = parameters_.weight();
    const int64_t zero = std::find(weight, weight + norm.all_channels(), A{0}) - weight;
    Fault fault{zero < norm.all_channels() ? Fault::Kind::zero_weight : Fault::Kind::none, zero};
    throw_if_noted(fault);
  }

  /// Calls visit(RowStrip, its start in the tile's strip, its channel) for each stretch of a row that has one kind of
  /// weight.
  template <class Visit>
  void each(const RowTile& tile, int64_t row, bool for_dx, Visit visit) const {
    Buffer<std::uint8_t> buffer;
    const auto stats = Stats<A, Centred>::load(stats_, row, norm_);
    // Unless it is cleared, padding is like the rest in all but the statistics and dx.
    const bool needs_mask = for_dx || norm_.zero_padding || stats.count == 0;
    const std::uint8_t* mask = needs_mask ? padding_of<(Centred && !Plain)>(norm_, tile, row, buffer).mask : nullptr;
    const Extras extras{mask, norm_.zero_padding, stats.count == 0, norm_.padding != nullptr, norm_.silu, from_output_};
    const int64_t group = norm_.groups == 1 ? 0 : row % norm_.groups;
    const A *weight = parameters_.weight(), *bias = parameters_.bias();
    if constexpr (PerElement) {
      const int64_t first = group * norm_.width() + tile.start;
      visit(Strip{tile.count, normaliser_of(stats), weight + first, Centred ? bias + first : nullptr, extras}, 0, 0);
    } else {
      const int64_t length = stretch_length(tile);
      for (int64_t k = 0; k < tile.channels; ++k) {
        const int64_t at = group * norm_.channels + tile.channel + k;
        visit(Strip{length, normaliser_of(stats), weight[at], Centred ? bias[at] : 0, extras}, k * length,
              tile.channel + k);
      }
    }
  }

  /// Calls fill(member, target) for the strip of each of a tile's rows.
  template <class Fill>
  void write_rows(const RowTile& tile, Elements<T>& result, Fill fill) const {
    for (int64_t first = 0; first < tile.rows; first += tile.adjacent) {
      const int64_t offset = tile.row(first) * norm_.width() + tile.start;
      result.write(offset, tile.adjacent * tile.count, stretch_length(tile), [&](Target<T> target) HWY_ATTR {
        for (int64_t k = 0; k < tile.adjacent; ++k) fill(first + k, target + k * tile.count);
      });
    }
  }

 private:
  HWY_INLINE int64_t stretch_length(const RowTile& tile) const {
    return PerElement ? tile.count : std::min(tile.count, norm_.positions);
  }

  WideParameters<A> parameters_;
  const Norm& norm_;
  const void* stats_;
  bool from_output_;
};

/// sum = x + residual, for a tile. `rows_ahead` is how far its loop prefetches.
template <class T>
HWY_NOINLINE HWY_FLATTEN void add_residual(const NormForward& job, const RowTile& tile, int64_t rows_ahead) {
  Elements<T> x(job.x, job.x_dtype), residual(job.residual, job.x_dtype), sum(job.sum, job.x_dtype);
  for (int64_t member = 0; member < tile.rows; ++member) {
    const int64_t offset = tile.row(member) * job.width() + tile.start;
    const T *first = x.read(offset, tile.count), *second = residual.read(offset, tile.count);
    sum.write(offset, tile.count, tile.count, [&](Target<T> target) HWY_ATTR {
      transform(tile.count, target, upcoming({offset + rows_ahead * job.width()}, residual, sum),
                [&](auto p, int64_t i) NORMA_IN_LOOP { return p.load(first + i) + p.load(second + i); });
    });
  }
}

/// The first pass of the forward kernels.
template <class T, bool Centred, bool Plain>
class Statistics : public RowPasses<Moments<Wide<T>>> {
 protected:
  using A = Wide<T>;
  using Base = RowPasses<Moments<A>>;
  using Base::layout_;

  explicit Statistics(const NormForward& job)
      : Base(RowLayout(job, Vectors<T, 1>::kLanes, job.residual != nullptr ? 2 : 1, false)), job_(job) {}

  const void* normalised() const { return job_.residual != nullptr ? job_.sum : job_.x; }

  const NormForward& job_;

 private:
  HWY_FLATTEN void reduce(BlockTask block, int64_t strip) const override {
    const RowTile tile = layout_.tile(block, strip, Pass::reduce);
    if (job_.residual != nullptr) add_residual<T>(job_, tile, layout_.cuts().groups);
    Elements<T> input(job_.x, job_.x_dtype), x(normalised(), job_.x_dtype);
    Buffer<std::uint8_t> mask;
    for (int64_t member = 0; member < tile.rows; ++member) {
      const int64_t row = tile.row(member);
      Padding padding = padding_of<(Centred && !Plain)>(job_, tile, row, mask);
      int64_t count = tile.count;
      // Padding at the end, which is the usual place, only makes the strip shorter.
      if (padding.count > 0 && count_padded(padding.mask + count - padding.count, padding.count) == padding.count) {
        count -= std::exchange(padding, {}).count;
      }
      const StripSource<T, Centred> source{x.read(row * job_.width() + tile.start, count), count, padding,
                                           upcoming(tile.ahead(member), input)};
      this->partials(block, member)[strip] = count > 0 ? compute_moments<A, Centred>(source, job_) : Moments<A>{};
    }
  }

  void merge(BlockTask block, int64_t first, int64_t last) const override {
    const RowTile tile = layout_.tile(block, 0, Pass::reduce);
    for (int64_t member = first; member < std::min(last, tile.rows); ++member) {
      merged_stats<A, Centred>(this->partials(block, member), layout_.cuts().tiles, job_)
          .save(job_.stats, tile.row(member), job_);
    }
  }
};

template <class T, bool Centred, bool Plain, bool PerElement>
class Forward final : public Statistics<T, Centred, Plain> {
  using Base = Statistics<T, Centred, Plain>;
  using Base::job_, Base::layout_, Base::normalised;

 public:
  explicit Forward(const NormForward& job) : Base(job), stretches_(job, job.stats, false) {}

 private:
  HWY_FLATTEN void apply(BlockTask block, int64_t strip) const override {
    const RowTile tile = layout_.tile(block, strip, Pass::apply);
    Elements<T> input(job_.x, job_.x_dtype), x(normalised(), job_.x_dtype),
        y(job_.y, job_.y_dtype, bypasses_cache(job_));
    stretches_.write_rows(tile, y, [&](int64_t member, Target<T> target) HWY_ATTR {
      const int64_t row = tile.row(member);
      stretches_.each(tile, row, false, [&](const auto stretch, int64_t within, int64_t /*channel*/) HWY_ATTR {
        const int64_t offset = row * job_.width() + tile.start + within;
        stretch.forward(x.read(offset, stretch.count), target + within, upcoming(tile.ahead(member, within), input));
      });
    });
  }

  Stretches<T, Centred, Plain, PerElement> stretches_;
};

/// Merging a row's GradSums leaves its negated DxTerms in the place of the first.
template <class T, bool Centred, bool Plain, bool PerElement>
class Backward final : RowPasses<GradSums<Wide<T>>> {
  using A = Wide<T>;
  using Base = RowPasses<GradSums<A>>;
  using Base::layout_;

 public:
  explicit Backward(const NormBackward& job)
      : Base(RowLayout(job, Vectors<T, 1>::kLanes, 2, true)),
        job_(job),
        stretches_(job, job.stats, job.from_output),
        dweight_(layout_.template partial_gradient<A>(job.dweight)),
        dbias_(layout_.template partial_gradient<A>(job.dbias)) {}

  void operator()() const {
    Base::operator()();
    dweight_.finish();
    dbias_.finish();
  }

 private:
  DType saved_dtype() const { return job_.from_output ? job_.y_dtype : job_.x_dtype; }

  HWY_FLATTEN void reduce(BlockTask block, int64_t strip) const override {
    const RowTile tile = layout_.tile(block, strip, Pass::reduce);
    Elements<T> x(job_.x, saved_dtype()), dy(job_.dy, job_.y_dtype);
    const int64_t opened = tile.opens_partials ? tile.count : 0;
    A *dweight = dweight_.cleared(tile.partials, opened), *dbias = dbias_.cleared(tile.partials, opened);
    for (int64_t member = 0; member < tile.rows; ++member) {
      const int64_t row = tile.row(member);
      GradSums<A> partial{0, 0};
      stretches_.each(
          tile, row, false, [&](const auto stretch, int64_t within, [[maybe_unused]] int64_t channel) HWY_ATTR {
            const int64_t offset = row * job_.width() + tile.start + within;
            const GradSums<A> sums = stretch.sums(x.read(offset, stretch.count), dy.read(offset, stretch.count),
                                                  dweight, dbias, upcoming(tile.ahead(member, within), x, dy));
            if constexpr (PerElement) {
              partial = sums;
            } else {
              const int64_t at = (row * job_.channels + channel) * layout_.pieces() + tile.piece;
              if (dbias != nullptr) dbias[at] = sums.g;
              if (dweight != nullptr) dweight[at] = sums.g_x_hat;
              partial = {partial.g + sums.g * stretch.weight, partial.g_x_hat + sums.g_x_hat * stretch.weight};
            }
          });
      this->partials(block, member)[strip] = partial;
    }
  }

  void merge(BlockTask block, int64_t first, int64_t last) const override {
    const RowTile tile = layout_.tile(block, 0, Pass::reduce);
    for (int64_t member = first; member < std::min(last, tile.rows); ++member) {
      GradSums<A>* partials = this->partials(block, member);
      GradSums<double> sums{0, 0};
      for (int64_t i = 0; i < layout_.cuts().tiles; ++i) sums = add_fields(sums, convert_fields<double>(partials[i]));
      *partials = std::bit_cast<GradSums<A>>(negated_dx_terms<A, Centred>(sums, job_, tile.row(member)));
    }
  }

  HWY_FLATTEN void apply(BlockTask block, int64_t strip) const override {
    if (job_.dx == nullptr) return;
    const RowTile tile = layout_.tile(block, strip, Pass::apply);
    Elements<T> x(job_.x, saved_dtype()), dy(job_.dy, job_.y_dtype), dsum(job_.dsum, job_.x_dtype),
        dx(job_.dx, job_.x_dtype, bypasses_cache(job_));
    stretches_.write_rows(tile, dx, [&](int64_t member, Target<T> target) HWY_ATTR {
      const int64_t row = tile.row(member);
      const auto negated = std::bit_cast<DxTerms<A>>(*this->partials(block, member));
      stretches_.each(tile, row, true, [&](const auto stretch, int64_t within, int64_t /*channel*/) HWY_ATTR {
        const int64_t offset = row * job_.width() + tile.start + within, count = stretch.count;
        stretch.backward(x.read(offset, count), dy.read(offset, count), negated,
                         job_.dsum != nullptr ? dsum.read(offset, count) : nullptr, target + within,
                         upcoming(tile.ahead(member, within), x, dy));
      });
    });
  }

  const NormBackward& job_;
  Stretches<T, Centred, Plain, PerElement> stretches_;
  PartialGradient<A> dweight_, dbias_;
};

template <template <class, bool, bool, bool> class Kernel, class T, bool Centred, bool Plain, class Job>
void run_kernel(const Job& job) {
  RowLayout::weight_per_element(job) ? Kernel<T, Centred, Plain, true>{job}() : Kernel<T, Centred, Plain, false>{job}();
}

}  // namespace

void forward_rows(const NormForward& job) {
  if (has_short_rows(job))
    return each_short_batch(job, {}, {}, [&](auto&& batch, auto... /*partials*/) { batch.forward(job); });
  with_variant(job, !job.has_mask_or_silu(), [&]<class T>(T /*type*/, auto centred, auto plain) {
    // Only a centred norm has extras in the forward pass.
    run_kernel<Forward, T, centred(), plain() || !centred()>(job);
  });
}

void backward_rows(const NormBackward& job) {
  if (has_short_rows(job) && !job.from_output)
    return each_short_batch(job, job.dweight, job.dbias,
                            [&](auto&& batch, auto... partials) { batch.backward(job, partials...); });
  with_variant(job, !job.has_mask_or_silu() && !job.from_output, [&]<class T>(T /*type*/, auto centred, auto plain) {
    run_kernel<Backward, T, centred(), plain()>(job);
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
