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

/// Where in the table the elements of picked[o, j] start, for row = o·count + j. It is −1 for an index out of range.
NORMA_INLINE int64_t source_of_row(const Indexed& job, int64_t row, Fault* fault) {
  const int64_t outer = job.sizes.outer == 1 ? 0 : row / job.count;
  const auto index = job.indices.load<int64_t>(row - outer * job.count);
  if (index >= 0 && index < job.sizes.length) return (outer * job.sizes.length + index) * job.sizes.inner;
  note_fault(fault, Fault::Kind::index, index, job.sizes.length);
  return -1;
}

}  // namespace norma::backend
