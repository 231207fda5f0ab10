// Plain norms of rows that are too short to repay the sums across a vector's lanes. A batch of rows is transposed, so
// that each lane has a row of its own.
#pragma once

#include "core/cpu/norm/batch.hpp"
#include "core/cpu/norm/strip.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {

inline constexpr int64_t kLongestShortRow = std::min<int64_t>(2 * Vectors<float, 1>::kLanes - 1, 20);
inline constexpr int64_t kShortRowBatch = 128;

inline bool has_short_rows(const Norm& norm) {
  const bool shares_parameters = norm.groups == 1 && norm.positions == 1;
  return norm.width() <= kLongestShortRow && !norm.has_mask_or_silu() &&
         (shares_parameters || !(norm.weight || norm.bias));
}

template <class A, bool Centred>
class ShortRows {
  using Column = std::array<A, kShortRowBatch>;  // one value of each row
  using Table = std::array<Column, kLongestShortRow + 1>;

 public:
  ShortRows(const Norm& norm, const WideParameters<A>& parameters, int64_t batch)
      : norm_(norm),
        parameters_(parameters),
        width_(norm.width()),
        first_(batch * kShortRowBatch),
        rows_(std::min(kShortRowBatch, norm.rows() - first_)) {}

  HWY_NOINLINE HWY_FLATTEN void forward(const NormForward& job) {
    if (job.residual != nullptr) {
      read(job.x, job.x_dtype, x_), read(job.residual, job.x_dtype, result_);
      each([&](int64_t i, int64_t row) NORMA_IN_LOOP { result_[i][row] += x_[i][row]; });
      write(job.sum, job.x_dtype);
    }
    read(job.residual != nullptr ? job.sum : job.x, job.x_dtype, x_);
    const Norm norm = unmasked();
    const A count = norm.as<A>().width, share = 1 / count;
    Column centres = {}, sums = {}, squares = {};
    if (Centred) each([&](int64_t i, int64_t row) NORMA_IN_LOOP { centres[row] += x_[i][row] * share; });
    each([&](int64_t i, int64_t row) NORMA_IN_LOOP {
      const A deviation = x_[i][row] - centres[row];
      sums[row] += Centred ? deviation : 0, squares[row] += deviation * deviation;
    });
    std::array<int, kShortRowBatch> is_hard;
    A* const stats = static_cast<A*>(job.stats);
#pragma omp simd
    for (int64_t row = 0; row < rows_; ++row) {
      const A residue = sums[row] * share, excess = residue * sums[row];
      const Moments<A> moments{count, centres[row], residue, squares[row] - excess};
      // A branch would keep the loop from becoming vectors.
      is_hard[row] = (int{sums[row] != 0} & int{2 * excess >= squares[row]}) | int{scale_needed(moments, norm) != 1};
      Stats<A, Centred>::of(moments, norm).save(stats, first_ + row, norm);
    }
    for (int64_t row = 0; row < rows_; ++row) {
      if (HWY_LIKELY(is_hard[row] == 0)) continue;
      const StripSource<A, Centred> source{flat_[0].data() + row * width_, width_};
      Stats<A, Centred>::of(compute_moments<A, Centred>(source, norm), norm).save(stats, first_ + row, norm);
    }
    load_stats(stats);
    for (int64_t i = 0; i < width_; ++i) strip(i).forward(x_[i].data(), {result_[i].data(), false}, {});
    write(job.y, job.y_dtype);
  }

  /// `dweight` and `dbias` are the batch's partial gradients, or null.
  HWY_NOINLINE HWY_FLATTEN void backward(const NormBackward& job, A* dweight, A* dbias) {
    read(job.x, job.x_dtype, x_), read(job.dy, job.y_dtype, dy_);
    load_stats(job.stats);
    for (int64_t i = 0; (dweight != nullptr || dbias != nullptr) && i < width_; ++i) {
      const GradSums<A> sums = strip(i).sums(x_[i].data(), dy_[i].data(), nullptr, nullptr, {});
      if (dweight != nullptr) dweight[i] = sums.g_x_hat;
      if (dbias != nullptr) dbias[i] = sums.g;
    }
    if (job.dx == nullptr) return;
    Column offsets = {}, slopes = {};
    each([&, weight = parameters_.weight()](int64_t i, int64_t row) NORMA_IN_LOOP {
      const A g = dy_[i][row] * weight[i],
              x_hat = (x_[i][row] * n_.scale[row] + n_.minus_centre[row]) * n_.r[row] + n_.shift[row];
      offsets[row] -= g, slopes[row] -= g * x_hat;
    });
    const Norm norm = unmasked();
    for (int64_t row = 0; row < rows_; ++row) {
      const auto [offset, slope] = Stats<A, Centred>{.scale = n_.scale[row], .count = norm.as<A>().width}.dx_terms(
          {offsets[row], slopes[row]}, norm);
      offsets[row] = offset, slopes[row] = slope;
    }
    if (job.dsum != nullptr) read(job.dsum, job.x_dtype, dsum_);
    for (int64_t i = 0; i < width_; ++i) {
      strip(i).backward(x_[i].data(), dy_[i].data(), {offsets.data(), slopes.data()},
                        job.dsum != nullptr ? dsum_[i].data() : nullptr, {result_[i].data(), false}, {});
    }
    write(job.dx, job.x_dtype);
  }

 private:
  static constexpr int64_t kLanes = Vectors<A, 1>::kLanes;

  HWY_INLINE void each(auto body) const {
    for (int64_t i = 0; i < width_; ++i) {
#pragma omp simd
      for (int64_t row = 0; row < rows_; ++row) body(i, row);
    }
  }
  /// A copy that tells the compiler how the statistics lie, so that the loops over them become vectors.
  Norm unmasked() const {
    Norm norm = norm_;
    norm.stat_fields = Stats<A, Centred>::kUnmaskedFields;
    return norm;
  }
  void load_stats(const void* stats) {
    const Norm norm = unmasked();
#pragma omp simd
    for (int64_t row = 0; row < rows_; ++row) {
      const Normaliser<A> n = normaliser_of(Stats<A, Centred>::load(stats, first_ + row, norm));
      n_.scale[row] = n.scale, n_.minus_centre[row] = n.minus_centre, n_.r[row] = n.r, n_.shift[row] = n.shift;
    }
  }
  RowStrip<A, Centred, true, const A*, A> strip(int64_t i) const {
    return {rows_,
            {n_.scale.data(), n_.minus_centre.data(), n_.r.data(), n_.shift.data()},
            parameters_.weight()[i],
            Centred ? parameters_.bias()[i] : 0};
  }

  // A row that is shorter than a vector reaches into the rows after it, which are written later.
  HWY_NOINLINE void read(const void* data, DType dtype, Table& table) {
    const Array from = Array{const_cast<void*>(data), dtype} + first_ * width_;
    with_float_type(dtype,
                    [&]<class T>(T /*type*/) HWY_ATTR { convert_run(from.as<T>(), rows_ * width_, flat_[0].data()); });
    prefetch(from.data, rows_ * width_ * size_of(dtype), rows_ * width_ * size_of(dtype));
    transpose(rows_of(flat_, width_), rows_of(table, kShortRowBatch), std::max(rows_, kLanes),
              std::max(width_, kLanes));
  }
  HWY_NOINLINE void write(void* data, DType dtype) {
    const Array to = Array{data, dtype} + first_ * width_;
    transpose(rows_of(result_, kShortRowBatch), rows_of(flat_, width_), std::max(width_, kLanes),
              std::max(rows_, kLanes));
    narrow(flat_[0].data(), rows_ * width_, to);
    prefetch(to.data, rows_ * width_ * size_of(dtype), rows_ * width_ * size_of(dtype));
  }
  static Rows<A> rows_of(Table& table, int64_t step) { return {{table.data(), dtype_of<A>()}, step}; }

  alignas(kCacheLine) Table flat_, x_, dy_, dsum_, result_;
  Normaliser<Column> n_;
  const Norm& norm_;
  const WideParameters<A>& parameters_;
  int64_t width_, first_, rows_;
};

/// Calls run(ShortRows, its partial dweight, its partial dbias) for each batch.
template <class Run>
void each_short_batch(const Norm& norm, Array dweight, Array dbias, Run run) {
  with_wide_float_type(norm.x_dtype, [&]<class A>(A /*type*/) {
    const int64_t batches = ceil_div(norm.rows(), kShortRowBatch), width = norm.width();
    const WideParameters<A> parameters(norm, width, 1);
    const PartialGradient<A> dweights(dweight, batches, width, 1), dbiases(dbias, batches, width, 1);
    parallel_for(batches, norm.rows() * width * 8, [&](int64_t first, int64_t last) {
      for (int64_t k = first; k < last; ++k) {
        norm.centred ? run(ShortRows<A, true>(norm, parameters, k), dweights.at(k * width), dbiases.at(k * width))
                     : run(ShortRows<A, false>(norm, parameters, k), dweights.at(k * width), dbiases.at(k * width));
      }
    });
    dweights.finish(), dbiases.finish();
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
