// The mean and the variance that a centred norm has measured, from the statistics that it saved.
#pragma once

#include "core/backend/statistics.hpp"

namespace norma::backend {

struct NormMoments : Norm {
  const void* stats = nullptr;
  Array mean = {}, variance = {};  // [samples, groups], of any floating-point dtype
};

template <class A>
NORMA_INLINE void write_moments(const NormMoments& job, int64_t row) {
  const auto stats = Stats<A, true>::load(job.stats, row, job);
  const double deviation = stats.r == 0 ? 0 : 1 / double{stats.r} / stats.scale;
  const double variance = deviation * deviation - job.as<A>().eps;
  job.mean.store_float(row, (double{stats.centre} + stats.residue) / stats.scale);
  job.variance.store_float(row, variance < 0 ? 0 : variance);
}

}  // namespace norma::backend
