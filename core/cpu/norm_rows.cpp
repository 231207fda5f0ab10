// Norms whose groups are contiguous rows. A row is cut into spans; each span is reduced to a part, the parts are
// merged in order, and the result is applied to each span. The cuts depend on the shape alone, and so do the bits.
#include <algorithm>
#include <utility>
#include <vector>

#include "core/cpu/norm_support.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/norm_rows.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/norm_span-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kCachedRow = 1 << 16;

/// Whether the weight is given to the vector loops for each element, or once for each span.
bool weight_per_element(const Norm& norm) {
  // Repeating each weight over its positions pays only if several samples use the copy.
  return norm.channels > 1 && norm.positions < (norm.samples >= 8 ? 128 : 16);
}

struct Place {
  int64_t sample, group, span;
};

/// How rows are cut. With one weight for each span, no span crosses from one channel into the next.
template <class A, bool PerElement>
struct Layout {
  using W = std::conditional_t<PerElement, const A*, A>;

  explicit Layout(const Norm& norm)
      : norm(norm),
        segment(PerElement ? norm.width() : norm.positions),
        pieces(ceil_div(segment, kSpan)),
        spans(pieces * (PerElement ? 1 : norm.channels)),
        // Few enough for a chain of f32 sums, and enough to outweigh the chunk's partial gradients.
        chunk(PerElement ? std::clamp<int64_t>(norm.samples / 16, 32, 256) : 1),
        chunks(ceil_div(norm.samples, chunk)),
        ahead(norm.width() > kCachedRow ? kSpan : std::max(kSpan, norm.width())),
        parameters(norm, norm.all_channels(), PerElement ? norm.positions : 1) {}

  /// A span, found in the tensors.
  struct Located {
    int64_t row, offset, count;
    int64_t parameter;  // index of its first
    int64_t within;     // its start in its segment
  };

  Located locate(Place place) const {
    const int64_t row = place.sample * norm.groups + place.group;
    const int64_t channel = PerElement ? 0 : (pieces == 1 ? place.span : place.span / pieces);
    const int64_t within = (place.span - channel * pieces) * kSpan;
    return {row, row * norm.width() + channel * segment + within, std::min(kSpan, segment - within),
            PerElement ? place.group * segment + within : place.group * norm.channels + channel, within};
  }

  /// The mask of a span, or null if it has no padding.
  const std::uint8_t* padded(Place place, const Located& at, Buffer<std::uint8_t>& buffer) const {
    if (norm.padding == nullptr) return nullptr;
    const std::uint8_t* sample = norm.padding + place.sample * norm.positions;
    const std::uint8_t* mask = PerElement ? buffer.data() : sample + at.within;
    for (int64_t i = 0; PerElement && i < at.count; ++i) buffer[i] = sample[(at.within + i) % norm.positions];
    std::uint8_t any = 0;
    for (int64_t i = 0; i < at.count; ++i) any |= mask[i];
    return any != 0 ? mask : nullptr;
  }

  Upcoming input(const void* tensor, DType dtype, const Located& at) const {
    return Upcoming::at(tensor, dtype, at.offset + ahead);
  }
  Upcoming output(const void* tensor, DType dtype, const Located& at) const {
    return Upcoming::at(norm.width() > kCachedRow ? nullptr : tensor, dtype, at.offset + (spans == 1 ? ahead : 0));
  }

  W parameter(const A* values, const Located& at) const {
    if constexpr (PerElement) return values == nullptr ? nullptr : values + at.parameter;
    if constexpr (!PerElement) return values == nullptr ? 0 : values[at.parameter];
  }

  template <bool Centred>
  Span<A, Centred, A, W> span(const Located& at, const Stats<A, Centred>& stats, const std::uint8_t* mask) const {
    return {norm,
            at.count,
            {stats.scale, stats.centre, stats.residue, stats.r},
            parameter(parameters.weight(), at),
            parameter(parameters.bias(), at),
            mask,
            Centred && stats.count == 0};
  }

  const Norm& norm;
  int64_t segment, pieces, spans;
  int64_t chunk, chunks;  // samples whose parameter gradients are summed by one task
  int64_t ahead;          // from a span to the one that is fetched meanwhile: the next row's, if the cache holds rows
  WideParameters<A> parameters;
};

/// One thread's forward work. A row of one span is converted once: apply() finds what reduce() has loaded.
template <class A, bool Centred, bool PerElement>
class Forward {
 public:
  using Part = Moments<A>;
  using Total = Stats<A, Centred>;

  Forward(const Layout<A, PerElement>& layout, const NormForward& job) : layout_(layout), job_(job) {}

  HWY_INLINE Part reduce(Place place) {
    const auto at = layout_.locate(place);
    if (job_.residual != nullptr) add_residual(at.offset, at.count);
    SpanSource<A> source{load(at.offset, at.count), at.count, layout_.output(job_.y, job_.y_dtype, at)};
    if (const std::uint8_t* padded = layout_.padded(place, at, mask_)) {
      const A* all = std::exchange(source.x, out_.data());
      source.count = 0;
      for (int64_t i = 0; i < at.count; ++i) {
        if (padded[i] == 0) out_[source.count++] = all[i];
      }
    }
    return measure<A, Centred>(source, job_);
  }

  HWY_INLINE Total merge(int64_t row, const Part* parts) const {
    const Total stats =
        layout_.spans == 1 ? Total::of(*parts, job_) : merge_parts<A, Centred>(parts, layout_.spans, job_);
    stats.save(job_.stats, row, job_);
    return stats;
  }

  HWY_INLINE void apply(Place place, const Total& stats) {
    const auto at = layout_.locate(place);
    const Array target = elements(job_.y, job_.y_dtype, at.offset);
    A* y = place_for(target, out_.data());
    auto span = layout_.template span<Centred>(at, stats, layout_.padded(place, at, mask_));
    span.upcoming.first = layout_.input(job_.x, job_.x_dtype, at);
    span.forward(load(at.offset, at.count), y);
    narrow(y, at.count, target);
  }

 private:
  void add_residual(int64_t offset, int64_t count) {
    const A* x = widen(elements(job_.x, job_.x_dtype, offset), count, in_.data());
    const A* residual = widen(elements(job_.residual, job_.x_dtype, offset), count, out_.data());
    const Array target = elements(job_.sum, job_.x_dtype, offset);
    A* sum = place_for(target, out_.data());
    for (int64_t i = 0; i < count; ++i) sum[i] = x[i] + residual[i];
    narrow(sum, count, target);
  }

  HWY_INLINE const A* load(int64_t offset, int64_t count) {
    if (std::exchange(loaded_offset_, offset) != offset) {
      loaded_ = widen(elements(job_.residual != nullptr ? job_.sum : job_.x, job_.x_dtype, offset), count, in_.data());
    }
    return loaded_;
  }

  Buffer<A> in_, out_;
  Buffer<std::uint8_t> mask_;
  const Layout<A, PerElement>& layout_;
  const NormForward& job_;
  int64_t loaded_offset_ = -1;
  const A* loaded_ = nullptr;
};

/// One thread's backward work. The partial gradients are [chunk, group, element] with a weight for each element,
/// and otherwise [row, span].
template <class A, bool Centred, bool PerElement>
class Backward {
  using Layout = HWY_NAMESPACE::Layout<A, PerElement>;
  using Span = HWY_NAMESPACE::Span<A, Centred, A, typename Layout::W>;

 public:
  using Part = Pair<A>;
  using Total = Pair<A>;

  Backward(const Layout& layout, const NormBackward& job, A* dweight, A* dbias)
      : layout_(layout), job_(job), dweight_(dweight), dbias_(dbias) {}

  HWY_INLINE Part reduce(Place place) {
    const auto at = layout_.locate(place);
    Span span = load(place, at);
    span.upcoming.first = layout_.output(job_.dx, job_.x_dtype, at);
    if constexpr (PerElement) {
      const int64_t chunk = place.sample / layout_.chunk;
      const auto partial = [&](A* partials) -> A* {
        if (partials == nullptr) return nullptr;
        A* values = partials + chunk * job_.groups * layout_.segment + at.parameter;
        if (place.sample == chunk * layout_.chunk) std::fill_n(values, at.count, 0);
        return values;
      };
      return span.sums(terms_, partial(dweight_), partial(dbias_));
    } else {
      const Pair<A> sums = span.sums(terms_, nullptr, nullptr);
      if (dbias_ != nullptr) dbias_[at.row * layout_.spans + place.span] = sums.first;
      if (dweight_ != nullptr) dweight_[at.row * layout_.spans + place.span] = sums.second;
      return {sums.first * span.weight, sums.second * span.weight};
    }
  }

  HWY_INLINE Total merge(int64_t row, const Part* parts) const {
    Pair<double> sums{0, 0};
    for (int64_t i = 0; i < layout_.spans; ++i) sums = {sums.first + parts[i].first, sums.second + parts[i].second};
    return Stats<A, Centred>::load(job_.stats, row, job_).projection({A(sums.first), A(sums.second)}, job_);
  }

  HWY_INLINE void apply(Place place, const Total& projection) {
    if (job_.dx == nullptr) return;
    const auto at = layout_.locate(place);
    const Array target = elements(job_.dx, job_.x_dtype, at.offset);
    A* dx = place_for(target, out_.data());
    Span span = load(place, at);
    span.upcoming = {layout_.input(job_.x, saved_dtype(), at), layout_.input(job_.dy, job_.y_dtype, at)};
    span.backward(terms_, projection, dx);
    if (job_.dsum != nullptr) {
      const A* added = widen(elements(job_.dsum, job_.x_dtype, at.offset), at.count, dy_.data());
      for (int64_t i = 0; i < at.count; ++i) dx[i] += added[i];
    }
    narrow(dx, at.count, target);
  }

 private:
  DType saved_dtype() const { return job_.from_output ? job_.y_dtype : job_.x_dtype; }

  HWY_INLINE Span load(Place place, const typename Layout::Located& at) {
    const Span span = layout_.template span<Centred>(at, Stats<A, Centred>::load(job_.stats, at.row, job_),
                                                     layout_.padded(place, at, mask_));
    if (std::exchange(loaded_offset_, at.offset) != at.offset) {
      const A* x = widen(elements(job_.x, saved_dtype(), at.offset), at.count, x_.data());
      const A* dy = widen(elements(job_.dy, job_.y_dtype, at.offset), at.count, dy_.data());
      terms_ = span.prepare(x, dy, job_.from_output, x_.data(), dy_.data());
    }
    return span;
  }

  Buffer<A> x_, dy_, out_;
  Buffer<std::uint8_t> mask_;
  const Layout& layout_;
  const NormBackward& job_;
  A *dweight_, *dbias_;
  int64_t loaded_offset_ = -1;
  typename Span::Terms terms_ = {};
};

/// Calls visit(sample, index) for the tasks in [first, last), which are numbered as [chunk, index below `count`].
template <class Layout, class Visit>
HWY_INLINE void walk(const Layout& layout, int64_t count, int64_t first, int64_t last, Visit visit) {
  for (int64_t chunk = first / count; chunk * count < last; ++chunk) {
    const int64_t end = std::min(count, last - chunk * count);
    const int64_t last_sample = std::min(layout.norm.samples, (chunk + 1) * layout.chunk);
    for (int64_t sample = chunk * layout.chunk; sample < last_sample; ++sample) {
      for (int64_t index = std::max<int64_t>(0, first - chunk * count); index < end; ++index) visit(sample, index);
    }
  }
}

template <class Worker, class Layout, class... Arguments>
void run(const Layout& layout, const Arguments&... arguments) {
  const Norm& norm = layout.norm;
  const int64_t bytes = norm.rows() * norm.width() * 8;
  const int64_t tasks = layout.chunks * norm.groups;
  if (layout.spans == 1 || tasks >= int64_t{2} * thread_count()) {
    // One thread does a whole row, which it finds in its cache the second time.
    return parallel_for(tasks, bytes, [&](int64_t first, int64_t last) HWY_ATTR {
      Worker worker(layout, arguments...);
      std::vector<typename Worker::Part> parts(layout.spans);
      walk(layout, norm.groups, first, last, [&](int64_t sample, int64_t group) HWY_ATTR {
        for (int64_t span = 0; span < layout.spans; ++span) parts[span] = worker.reduce({sample, group, span});
        const auto total = worker.merge(sample * norm.groups + group, parts.data());
        for (int64_t span = 0; span < layout.spans; ++span) worker.apply({sample, group, span}, total);
      });
    });
  }

  // Too few rows for the threads: they share each row, span by span.
  std::vector<typename Worker::Part> parts(norm.rows() * layout.spans);
  std::vector<typename Worker::Total> totals;
  const auto each_span = [&](auto visit) HWY_ATTR {
    parallel_for(tasks * layout.spans, bytes, [&](int64_t first, int64_t last) HWY_ATTR {
      Worker worker(layout, arguments...);
      for (int64_t task = first; task < last; ++task) {
        walk(layout, norm.groups * layout.spans, task, task + 1, [&](int64_t sample, int64_t index) HWY_ATTR {
          const Place place{sample, index / layout.spans, index % layout.spans};
          visit(worker, place, sample * norm.groups + place.group);
        });
      }
    });
  };
  each_span([&](Worker& worker, Place place, int64_t row)
                HWY_ATTR { parts[row * layout.spans + place.span] = worker.reduce(place); });
  const Worker merger(layout, arguments...);
  for (int64_t row = 0; row < norm.rows(); ++row) totals.push_back(merger.merge(row, &parts[row * layout.spans]));
  each_span([&](Worker& worker, Place place, int64_t row) HWY_ATTR { worker.apply(place, totals[row]); });
}

template <class A, bool Centred, bool PerElement>
void run_backward(const NormBackward& job) {
  const Layout<A, PerElement> layout(job);
  if (job.from_output) require_invertible(layout.parameters.weight(), job.all_channels());
  const int64_t run_length = PerElement ? job.positions : layout.pieces;
  const auto partials = [&](Array grad) {
    return grad ? Scratch<A>(layout.chunks * job.all_channels() * run_length) : Scratch<A>();
  };
  const Scratch<A> dweight = partials(job.dweight);
  const Scratch<A> dbias = partials(job.dbias);
  run<Backward<A, Centred, PerElement>>(layout, job, dweight.data(), dbias.data());
  sum_partials(dweight.data(), layout.chunks, job.all_channels(), run_length, job.dweight);
  sum_partials(dbias.data(), layout.chunks, job.all_channels(), run_length, job.dbias);
}

}  // namespace

void forward_rows(const NormForward& job) {
  with_variant(job, [&]<class A>(A /*type*/, auto centred) {
    weight_per_element(job) ? run<Forward<A, centred(), true>>(Layout<A, true>(job), job)
                            : run<Forward<A, centred(), false>>(Layout<A, false>(job), job);
  });
}

void backward_rows(const NormBackward& job) {
  with_variant(job, [&]<class A>(A /*type*/, auto centred) {
    weight_per_element(job) ? run_backward<A, centred(), true>(job) : run_backward<A, centred(), false>(job);
  });
}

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
