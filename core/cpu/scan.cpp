#include <algorithm>
#include <array>

#include "core/cpu/kernels.hpp"

void norma::cpu::scan(const Scan& job) {
  // A task sums this many neighbouring columns side by side, so that it uses whole cache lines.
  constexpr int64_t kColumns = 64;
  const Around sizes = job.sizes;
  const int64_t across = ceil_div(sizes.inner, kColumns), count = sizes.outer * sizes.length * sizes.inner;
  with_total_type(job, [&]<class Total>(Total /*type*/) {
    parallel_for(sizes.outer * across, count * 32, [&](int64_t first, int64_t last) {
      const Scan local = job;  // a store could alias the original, which would be read again and again
      for (int64_t task = first; task < last; ++task) {
        const int64_t outer = task / across, column = task % across * kColumns;
        const int64_t width = std::min(kColumns, sizes.inner - column);
        std::array<Total, kColumns> totals = {};
        for (int64_t step = 0; step < sizes.length; ++step) {
          const int64_t at = local.offset(outer, step, column);
          for (int64_t i = 0; i < width; ++i) local.out.store(at + i, totals[i] += local.in.load<Total>(at + i));
        }
      }
    });
  });
}
