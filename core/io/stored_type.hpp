// The dtypes of a safetensors file, and Norma's dtype for each.
#pragma once

#include <norma/dtype.hpp>
#include <span>
#include <string_view>

namespace norma::io {

struct StoredType {
  std::string_view name;
  int bytes;    // of an element in the file
  DType dtype;  // holds each of its values exactly
  /// Converts elements to `dtype`. It is null if they are of that dtype already.
  void (*widen)(std::string_view stored, char* widened) = nullptr;
};

/// All that Norma reads. The first with a dtype is the one that it is written as, and those are in the order of a
/// file's data.
std::span<const StoredType> stored_types();

}  // namespace norma::io
