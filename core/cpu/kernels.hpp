// The CPU's side of each job of backend::Backend.
#pragma once

#include "core/backend/backend.hpp"
#include "core/backend/statistics.hpp"
#include "core/cpu/parallel.hpp"

namespace norma::cpu {

using namespace backend;

void map(const Map& job);
void reduce(const Reduce& job);
void multiply(const Product& job);
void update(const UpdateRule& rule, double lr, const UpdateTarget& target);
void forward_rows(const NormForward& job);
void backward_rows(const NormBackward& job);
void forward_columns(const NormForward& job);
void backward_columns(const NormBackward& job);

/// The instruction set that Highway has chosen.
const char* vector_target();

/// Uninitialised values from the caching allocator, for the length of one job.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t count) : block_(cpu_backend().allocator().allocate(count * sizeof(T))) {}
  T* data() const { return block_ ? static_cast<T*>(block_->data) : nullptr; }

 private:
  CachingAllocator::Handle block_;
};

/// A team of one, for the row routines that are shared with the GPU. One long chain of sums needs f64.
struct Alone {
  template <class A>
  using Total = double;
  static int lane() { return 0; }
  static int size() { return 1; }
  static bool any(bool flag) { return flag; }
  template <class T>
  static T sum(T value) {
    return value;
  }
  template <class T>
  static T max(T value) {
    return value;
  }
};

}  // namespace norma::cpu
