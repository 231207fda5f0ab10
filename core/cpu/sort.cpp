#include <algorithm>
#include <utility>

#include "core/cpu/kernels.hpp"

void norma::cpu::sort(const Sort& job) {
  // A key and its index. The index breaks ties, which makes any sort stable.
  using Entry = std::pair<std::uint64_t, int64_t>;
  const Scratch<Entry> scratch(job.rows * job.length);
  parallel_for(job.rows, job.rows * job.length * 128, [&](int64_t first, int64_t last) {
    Entry* const entries = scratch.data() + first * job.length;
    for (int64_t row = first; row < last; ++row) {
      for (int64_t i = 0; i < job.length; ++i) entries[i] = {sort_key(job, row, i), i};
      // A small heap turns most elements away with one comparison, but a large one is slower than a whole sort.
      if (job.kept <= job.length / 4) {
        std::partial_sort(entries, entries + job.kept, entries + job.length);
      } else {
        std::sort(entries, entries + job.length);
      }
      for (int64_t i = 0; i < job.kept; ++i) job.indices[row * job.kept + i] = entries[i].second;
    }
  });
}
