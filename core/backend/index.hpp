#pragma once

#include "core/backend/fault.hpp"
#include "core/backend/reduce.hpp"

namespace norma::backend {

/// Pairs table[o, indices[j], i] with picked[o, j, i], for j below `count`.
struct Indexed {
  Around sizes;  // of the table
  int64_t count;
  Array indices, table, picked;
};

/// Copies from the table into picked[o, j, first], picked[o, j, first + step], ..., where row = o·count + j.
template <class T>
NORMA_INLINE void gather_row(const Indexed& job, int64_t row, int64_t first, int64_t step, Fault* fault) {
  const auto index = job.indices.load<int64_t>(row % job.count);
  const bool valid = index >= 0 && index < job.sizes.length;
  if (!valid) note_fault(fault, Fault::Kind::index, index, job.sizes.length);
  const int64_t inner = job.sizes.inner;
  const int64_t source = (row / job.count * job.sizes.length + (valid ? index : 0)) * inner;
  for (int64_t i = first; i < inner; i += step) {
    job.picked.as<T>()[row * inner + i] = valid ? job.table.as<T>()[source + i] : T{};
  }
}

}  // namespace norma::backend
