// The mean and the variance that a centred norm has measured, from the statistics that it saved.
#pragma once

#include "core/backend/statistics.hpp"

namespace norma::backend {

struct NormMoments : Norm {
  const void* stats = nullptr;
  Array mean = {}, variance = {};  // [samples, groups], of any floating-point dtype
  /// Makes them running statistics, in which this call has that share. Their variance is the unbiased one.
  bool running = false;
  double momentum = 1;
};

template <class A>
NORMA_INLINE void write_moments(const NormMoments& job, int64_t row) {
  const auto stats = Stats<A, true>::load(job.stats, row, job);
  const double deviation = stats.r == 0 ? 0 : 1 / double{stats.r} / stats.scale;
  const double variance = deviation * deviation - job.as<A>().eps;
  const auto write = [&](Array target, double value, double correction) {
    if (job.running) value = target.load_float<double>(row) * (1 - job.momentum) + value * (correction * job.momentum);
    target.store_float(row, value);
  };
  write(job.mean, (double{stats.centre} + stats.residue) / stats.scale, 1);
  write(job.variance, variance < 0 ? 0 : variance, job.as_double.width / (job.as_double.width - 1));
}

}  // namespace norma::backend
