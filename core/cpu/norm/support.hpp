// The partials of the CPU norms that need no vectors: shared limits, parameters in, merging, and gradients out.
#pragma once

#include <algorithm>

#include "core/backend/statistics.hpp"
#include "core/cpu/scratch.hpp"

namespace norma::cpu {

/// The most elements that one vector loop takes.
inline constexpr int64_t kLongestStrip = 4096;

/// Whether a result of x's size is written past the caches. It would not stay there for its reader, and each of its
/// lines would first be read from memory.
bool bypasses_cache(const Norm& norm);

/// Where a loop fetches ahead: from `offset` on, at the loop's own pace or at half of it.
struct Ahead {
  int64_t offset;
  bool half_pace = false;
};

/// The padded elements of a strip.
struct Padding {
  const std::uint8_t* mask = nullptr;  // null if there are none
  int64_t count = 0;
};

/// The weight plus its offset, and the bias, as wide values with each one repeated `repeat` times.
/// A missing one reads as ones or zeros. An uncentred norm has no bias. A modulated norm has them for each sample.
template <class A>
class WideParameters {
 public:
  WideParameters(const Norm& norm, int64_t count, int64_t repeat);
  ~WideParameters();  // out of line, since each of many kernels would have a copy
  const A* weight(int64_t sample = 0) const { return weight_ + sample * pitch_; }
  const A* bias(int64_t sample = 0) const { return bias_ + sample * pitch_; }

 private:
  Scratch<A> weight_copy_, bias_copy_, modulated_;
  const A* weight_;
  const A* bias_ = nullptr;
  int64_t pitch_ = 0;
};

/// The partial sums of a parameter's gradient, as [rows, count, run]. There are none if `gradient` is null,
/// unless they are `needed` for something else.
template <class A>
class PartialGradient {
 public:
  PartialGradient(Array gradient, int64_t rows, int64_t count, int64_t run, bool needed = false);
  ~PartialGradient();
  /// Null if there are none.
  A* at(int64_t index) const { return values_ == nullptr ? nullptr : values_ + index; }
  /// The same, after `count` of them are set to zero.
  A* cleared(int64_t index, int64_t count) const {
    if (values_ != nullptr) std::fill_n(values_ + index, count, 0);
    return at(index);
  }
  /// Adds them into the gradient, in a fixed order.
  void finish() const;

 private:
  Array gradient_;
  int64_t rows_, count_, run_;
  Scratch<A> scratch_;
  A* values_;
};

template <class A, bool Centred>
[[gnu::noinline]] Moments<A> merge_moments(const Moments<A>* partials, int64_t count, const Norm& norm) {
  SingleThread threads;
  return compute_moments<A, Centred>(PartialMoments<A, double, SingleThread>{partials, count, threads}, norm);
}

/// A group's statistics, from the moments of its `count` slices.
template <class A, bool Centred>
NORMA_INLINE Stats<A, Centred> merged_stats(const Moments<A>* partials, int64_t count, const Norm& norm) {
  return Stats<A, Centred>::of(count == 1 ? *partials : merge_moments<A, Centred>(partials, count, norm), norm);
}

/// A group's DxTerms with their signs turned, so that the loops need only multiply and add.
template <class A, bool Centred>
NORMA_INLINE DxTerms<A> negated_dx_terms(GradSums<double> sums, const NormBackward& job, int64_t row) {
  const auto [offset, slope] = Stats<A, Centred>::load(job.stats, row, job).dx_terms(convert_fields<A>(sums), job);
  return {-offset, -slope};
}

}  // namespace norma::cpu
