// Norms whose groups are contiguous rows. Each span of a row is reduced to a part, the parts are merged in order, and
// the result is applied to each span.
#include <algorithm>
#include <utility>

#include "core/cpu/norm/row_layout.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/norm/rows.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/norm/elements-inl.hpp"
#include "core/cpu/norm/strip-inl.hpp"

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

/// The padding of a row's span. A span that crosses channels has its mask laid out in `buffer`.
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

/// What both directions share.
template <class T, bool Centred, bool Plain, bool PerElement>
class Rows : public TwoPasses {
 protected:
  using A = Wide<T>;
  using W = std::conditional_t<PerElement, const A*, A>;
  using RowSpan = Span<T, Centred, Plain, A, W>;
  static constexpr int64_t kLanes = Vectors<T, 1>::kLanes;

  Rows(const Norm& norm, const void* stats, bool from_output, const RowLayout& layout)
      : layout_(layout),
        parameters_(norm, norm.all_channels(), PerElement ? norm.positions : 1),
        norm_(norm),
        stats_(stats),
        from_output_(from_output) {}

  HWY_INLINE Padding padding(const RowTile& tile, int64_t row, Buffer<std::uint8_t>& buffer) const {
    return Centred && !Plain && norm_.padding != nullptr ? find_padding(norm_, tile, row, buffer) : Padding{};
  }

  /// Calls visit(span, its start in the tile's span, its channel) for each stretch of a row that has one kind of
  /// weight.
  template <class Visit>
  HWY_INLINE void each_stretch(const RowTile& tile, int64_t row, bool for_dx, Visit visit) const {
    Buffer<std::uint8_t> mask;
    const auto stats = Stats<A, Centred>::load(stats_, row, norm_);
    // Unless it is cleared, padding is like the rest in all but the statistics and dx.
    const bool needs_mask = for_dx || norm_.zero_padding || stats.count == 0;
    const Extras extras{needs_mask ? padding(tile, row, mask).mask : nullptr, norm_.zero_padding, stats.count == 0,
                        norm_.silu, from_output_};
    const int64_t group = norm_.groups == 1 ? 0 : row % norm_.groups;
    const A *weight = parameters_.weight(), *bias = parameters_.bias();
    if constexpr (PerElement) {
      const int64_t first = group * norm_.width() + tile.start;
      visit(RowSpan{tile.count, normaliser_of(stats), weight + first, Centred ? bias + first : nullptr, extras}, 0, 0);
    } else {
      const int64_t length = stretch_length(tile);
      for (int64_t k = 0; k < tile.channels; ++k) {
        const int64_t at = group * norm_.channels + tile.channel + k;
        visit(RowSpan{length, normaliser_of(stats), weight[at], Centred ? bias[at] : 0, extras}, k * length,
              tile.channel + k);
      }
    }
  }

  HWY_INLINE int64_t stretch_length(const RowTile& tile) const {
    return PerElement ? tile.count : std::min(tile.count, norm_.positions);
  }

  /// Calls fill(member, target) for the span of each of a tile's rows.
  template <class Fill>
  HWY_INLINE void write_rows(const RowTile& tile, Elements<T>& result, Fill fill) const {
    for (int64_t first = 0; first < tile.rows; first += tile.adjacent) {
      const int64_t offset = tile.row(first) * norm_.width() + tile.start;
      result.write(offset, tile.adjacent * tile.count, stretch_length(tile), [&](Target<T> target) NORMA_IN_LOOP {
        for (int64_t k = 0; k < tile.adjacent; ++k) fill(first + k, target + k * tile.count);
      });
    }
  }

  /// A row's parts in its block's workspace.
  template <class Part>
  HWY_INLINE Part* parts(BlockTask block, int64_t member) const {
    return static_cast<Part*>(block.workspace) + member * layout_.cuts().tiles;
  }

  template <class Part>
  void run_with() const {
    run(layout_.cuts(), layout_.cuts().groups * layout_.cuts().tiles * sizeof(Part));
  }

  RowLayout layout_;
  WideParameters<A> parameters_;

 private:
  const Norm& norm_;
  const void* stats_;
  bool from_output_;
};

template <class T, bool Centred, bool Plain, bool PerElement>
class Forward final : Rows<T, Centred, Plain, PerElement> {
  using Base = Rows<T, Centred, Plain, PerElement>;
  using A = Wide<T>;
  using Base::layout_;

 public:
  explicit Forward(const NormForward& job)
      : Base(job, job.stats, false, RowLayout(job, Base::kLanes, job.residual != nullptr ? 2 : 1, false)), job_(job) {}

  void operator()() const { this->template run_with<Moments<A>>(); }

 private:
  const void* normalised() const { return job_.residual != nullptr ? job_.sum : job_.x; }

  HWY_FLATTEN void reduce(BlockTask block, int64_t span) const override {
    const RowTile tile = layout_.tile(block, span, Pass::reduce);
    if (job_.residual != nullptr) add_residual(tile);
    Elements<T> input(job_.x, job_.x_dtype), x(normalised(), job_.x_dtype);
    Buffer<std::uint8_t> mask;
    for (int64_t member = 0; member < tile.rows; ++member) {
      const int64_t row = tile.row(member);
      Padding padding = this->padding(tile, row, mask);
      int64_t count = tile.count;
      // Padding at the end, which is the usual place, only makes the span shorter.
      if (padding.count > 0 && count_padded(padding.mask + count - padding.count, padding.count) == padding.count) {
        count -= std::exchange(padding, {}).count;
      }
      const SpanSource<T, Centred> source{x.read(row * job_.width() + tile.start, count), count, padding,
                                          upcoming(tile.ahead(member), input)};
      this->template parts<Moments<A>>(block, member)[span] =
          count > 0 ? compute_moments<A, Centred>(source, job_) : Moments<A>{};
    }
  }

  void add_residual(const RowTile& tile) const {
    Elements<T> x(job_.x, job_.x_dtype), residual(job_.residual, job_.x_dtype), sum(job_.sum, job_.x_dtype);
    for (int64_t member = 0; member < tile.rows; ++member) {
      const int64_t offset = tile.row(member) * job_.width() + tile.start;
      const T *first = x.read(offset, tile.count), *second = residual.read(offset, tile.count);
      sum.write(offset, tile.count, tile.count, [&](Target<T> target) NORMA_IN_LOOP {
        transform(tile.count, target, upcoming({offset + layout_.cuts().groups * job_.width()}, residual, sum),
                  [&](auto p, int64_t i) NORMA_IN_LOOP { return p.load(first + i) + p.load(second + i); });
      });
    }
  }

  void merge(BlockTask block, int64_t first, int64_t last) const override {
    const RowTile tile = layout_.tile(block, 0, Pass::reduce);
    for (int64_t member = first; member < std::min(last, tile.rows); ++member) {
      merge_parts<A, Centred>(this->template parts<Moments<A>>(block, member), layout_.cuts().tiles, job_)
          .save(job_.stats, tile.row(member), job_);
    }
  }

  HWY_FLATTEN void apply(BlockTask block, int64_t span) const override {
    const RowTile tile = layout_.tile(block, span, Pass::apply);
    Elements<T> input(job_.x, job_.x_dtype), x(normalised(), job_.x_dtype),
        y(job_.y, job_.y_dtype, bypasses_cache(job_));
    this->write_rows(tile, y, [&](int64_t member, Target<T> target) NORMA_IN_LOOP {
      const int64_t row = tile.row(member);
      this->each_stretch(tile, row, false, [&](const auto stretch, int64_t within, int64_t /*channel*/) NORMA_IN_LOOP {
        const int64_t offset = row * job_.width() + tile.start + within;
        stretch.forward(x.read(offset, stretch.count), target + within, upcoming(tile.ahead(member, within), input));
      });
    });
  }

  const NormForward& job_;
};

/// A row's parts are {Σg, Σg·x̂}. Merging leaves its correction in the first one's place.
template <class T, bool Centred, bool Plain, bool PerElement>
class Backward final : Rows<T, Centred, Plain, PerElement> {
  using Base = Rows<T, Centred, Plain, PerElement>;
  using A = Wide<T>;
  using Base::layout_;

 public:
  explicit Backward(const NormBackward& job)
      : Base(job, job.stats, job.from_output, RowLayout(job, Base::kLanes, 2, true)),
        job_(job),
        dweight_(layout_.template partial_gradient<A>(job.dweight)),
        dbias_(layout_.template partial_gradient<A>(job.dbias)) {}

  void operator()() const {
    if (job_.from_output) require_invertible(this->parameters_.weight(), job_.all_channels());
    this->template run_with<Pair<A>>();
    dweight_.finish();
    dbias_.finish();
  }

 private:
  DType saved_dtype() const { return job_.from_output ? job_.y_dtype : job_.x_dtype; }

  HWY_FLATTEN void reduce(BlockTask block, int64_t span) const override {
    const RowTile tile = layout_.tile(block, span, Pass::reduce);
    Elements<T> x(job_.x, saved_dtype()), dy(job_.dy, job_.y_dtype);
    const int64_t opened = tile.opens_partials ? tile.count : 0;
    A *dweight = dweight_.cleared(tile.partials, opened), *dbias = dbias_.cleared(tile.partials, opened);
    for (int64_t member = 0; member < tile.rows; ++member) {
      const int64_t row = tile.row(member);
      Pair<A> part{0, 0};
      this->each_stretch(
          tile, row, false, [&](const auto stretch, int64_t within, [[maybe_unused]] int64_t channel) NORMA_IN_LOOP {
            const int64_t offset = row * job_.width() + tile.start + within;
            const Pair<A> sums = stretch.sums(x.read(offset, stretch.count), dy.read(offset, stretch.count), dweight,
                                              dbias, upcoming(tile.ahead(member, within), x, dy));
            if constexpr (PerElement) {
              part = sums;
            } else {
              const int64_t at = (row * job_.channels + channel) * layout_.pieces() + tile.piece;
              if (dbias != nullptr) dbias[at] = sums.first;
              if (dweight != nullptr) dweight[at] = sums.second;
              part = {part.first + sums.first * stretch.weight, part.second + sums.second * stretch.weight};
            }
          });
      this->template parts<Pair<A>>(block, member)[span] = part;
    }
  }

  void merge(BlockTask block, int64_t first, int64_t last) const override {
    const RowTile tile = layout_.tile(block, 0, Pass::reduce);
    for (int64_t member = first; member < std::min(last, tile.rows); ++member) {
      auto* parts = this->template parts<Pair<A>>(block, member);
      Pair<double> sums{0, 0};
      for (int64_t i = 0; i < layout_.cuts().tiles; ++i)
        sums = {sums.first + parts[i].first, sums.second + parts[i].second};
      *parts = correction_of<A, Centred>(sums, job_, tile.row(member));
    }
  }

  HWY_FLATTEN void apply(BlockTask block, int64_t span) const override {
    if (job_.dx == nullptr) return;
    const RowTile tile = layout_.tile(block, span, Pass::apply);
    Elements<T> x(job_.x, saved_dtype()), dy(job_.dy, job_.y_dtype), dsum(job_.dsum, job_.x_dtype),
        dx(job_.dx, job_.x_dtype, bypasses_cache(job_));
    this->write_rows(tile, dx, [&](int64_t member, Target<T> target) NORMA_IN_LOOP {
      const int64_t row = tile.row(member);
      const Pair<A> correction = *this->template parts<Pair<A>>(block, member);
      this->each_stretch(tile, row, true, [&](const auto stretch, int64_t within, int64_t /*channel*/) NORMA_IN_LOOP {
        const int64_t offset = row * job_.width() + tile.start + within, count = stretch.count;
        stretch.backward(x.read(offset, count), dy.read(offset, count), correction,
                         job_.dsum != nullptr ? dsum.read(offset, count) : nullptr, target + within,
                         upcoming(tile.ahead(member, within), x, dy));
      });
    });
  }

  const NormBackward& job_;
  PartialGradient<A> dweight_, dbias_;
};

template <template <class, bool, bool, bool> class Kernel, class Job>
void run_kernel(const Job& job, bool is_plain) {
  with_variant(job, is_plain, [&]<class T>(T /*type*/, auto centred, auto plain) {
    RowLayout::weight_per_element(job) ? Kernel<T, centred(), plain(), true>{job}()
                                       : Kernel<T, centred(), plain(), false>{job}();
  });
}

}  // namespace

void forward_rows(const NormForward& job) { run_kernel<Forward>(job, !job.has_mask_or_silu()); }
void backward_rows(const NormBackward& job) { run_kernel<Backward>(job, !job.has_mask_or_silu() && !job.from_output); }

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace norma::cpu {

HWY_EXPORT(forward_rows);
HWY_EXPORT(backward_rows);

void forward_rows(const NormForward& job) { HWY_DYNAMIC_DISPATCH(forward_rows)(job); }
void backward_rows(const NormBackward& job) { HWY_DYNAMIC_DISPATCH(backward_rows)(job); }

}  // namespace norma::cpu
#endif
