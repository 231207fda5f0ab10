// The dtypes of a safetensors file, and Norma's dtype for each.
#pragma once

#include <norma/dtype.hpp>
#include <string>
#include <string_view>

namespace norma::io {

struct StoredType {
  std::string_view name;
  int bytes;    // of an element in the file
  DType dtype;  // holds each of its values exactly
  /// Converts elements to `dtype`. It is null if they are of that dtype already.
  void (*widen)(std::string_view stored, char* widened) = nullptr;
};

/// The type that a dtype is written as. The addresses of these are in the order of a file's data.
const StoredType& stored_type_of(DType dtype);
/// Null if Norma cannot read that type.
const StoredType* stored_type_named(std::string_view name);
/// All names, for a message.
std::string stored_type_names();

}  // namespace norma::io
