// The header of a safetensors file, to and from its JSON text.
#pragma once

#include <norma/files.hpp>
#include <vector>

#include "core/io/stored_type.hpp"

namespace norma::io {

inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's limit
inline constexpr std::size_t kMaxMetadataKeys = 1'000'000;     // a key takes ten times its text in memory

struct Entry {
  std::string name;
  const StoredType* type = nullptr;
  Shape shape;
  std::uint64_t begin = 0, end = 0;  // in bytes, from the end of the header
};

struct Header {
  std::vector<Entry> entries;  // in the order of their data
  Metadata metadata;
};

// The errors of these functions give only the cause.

/// Lays the tensors out as Python's writer does: widest elements first, so that each tensor is aligned.
Header plan_header(const StateDict& tensors, const Metadata& metadata);
/// The JSON, padded to a multiple of eight bytes.
std::string format_header(const Header& header);
/// Throws unless the entries fill the `data_bytes` after the header exactly.
Header parse_header(std::string text, std::uint64_t data_bytes);

}  // namespace norma::io
