// Parameters that were built with no values. A job that would read one throws, until all of it has been written.
#pragma once

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

struct Unloaded {
  std::atomic<int64_t> elements;  // that are yet to be written, as through views
  std::string name = "a parameter";
};

inline bool is_unloaded(const Storage& storage) { return storage.unloaded && storage.unloaded->elements > 0; }
void mark_unloaded(const Tensor& tensor);
/// For `array_of`, which cannot tell a read from a write.
void note_use_of_unloaded(const Storage& storage);

/// This thread's. A constructor may compute with its parameters before they have values.
struct UnloadedReads {
  bool are_allowed = false, have_happened = false;
};
UnloadedReads& unloaded_reads();
/// If this thread has read an unloaded tensor since the last such call, this one is taken to be computed from it.
void inherit_unloaded(const Tensor& tensor);

/// Runs a job that may write to `target`, which then counts as loaded.
void overwrite(const Tensor& target, const std::function<void()>& job);

}  // namespace norma::detail
