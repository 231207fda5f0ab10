// The mean and the variance that a centred norm has measured, from the statistics that it saved.
#pragma once

#include "core/backend/statistics.hpp"

namespace norma::backend {

/// Where a norm leaves its moments, if anywhere.
struct MomentTargets {
  Array mean = {}, variance = {};  // [samples, groups], of any floating-point dtype
  /// Makes them running statistics, in which this call has that share. Their variance is the unbiased one.
  bool running = false;
  double momentum = 1;
  int64_t* counter = nullptr;  // of the calls

  template <class A>
  NORMA_INLINE void write(const Stats<A, true>& stats, int64_t row, const Norm& norm) const {
    const double old_mean = running ? mean.load_float<double>(row) : 0;
    const double old_variance = running ? variance.load_float<double>(row) : 0;
    const double deviation = stats.r == 0 ? 0 : 1 / double{stats.r} / stats.scale;
    const double biased = deviation * deviation - norm.as<A>().eps;
    const auto write = [&](Array target, double old, double value, double correction) {
      target.store_float(row, running ? old * (1 - momentum) + value * (correction * momentum) : value);
    };
    write(mean, old_mean, (double{stats.centre} + stats.residue) / stats.scale, 1);
    write(variance, old_variance, biased < 0 ? 0 : biased, norm.as_double.width / (norm.as_double.width - 1));
    if (row == 0 && counter != nullptr) ++*counter;
  }
};

}  // namespace norma::backend
