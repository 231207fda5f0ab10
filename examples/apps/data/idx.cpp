// An IDX file is two zero bytes, a type byte, the number of axes, each size as a big-endian 32-bit number, and
// then the values in row-major order.
#include "examples/apps/data/idx.hpp"

#include <array>
#include <norma/create.hpp>
#include <norma/format.hpp>

#include "examples/apps/data/file.hpp"
#include "examples/apps/data/limits.hpp"
#include "examples/apps/data/text.hpp"

namespace example {

norma::Tensor read_idx(const std::filesystem::path& path, int rank) {
  File file(path);
  const auto require_bytes = [&](std::int64_t got, std::int64_t needed, std::string_view part) {
    if (got < needed) refuse(path, fmt::format("is cut off: it has {} bytes of {}, but needs {}", got, part, needed));
  };
  const auto read_word = [&](std::string_view part) {
    std::array<std::uint8_t, 4> word{};
    require_bytes(file.read(word.data(), 4), 4, part);
    return word;
  };

  const auto magic = read_word("magic number");
  if (magic[0] != 0 || magic[1] != 0) {
    refuse(path, fmt::format("is not an IDX file: it starts with {:02x}, but needs 00 00", fmt::join(magic, " ")));
  }
  if (magic[2] != 8) refuse(path, fmt::format("holds IDX type {:#04x}, but needs unsigned bytes, 0x08", magic[2]));
  if (magic[3] != rank) refuse(path, fmt::format("has {} axes, but needs {}", magic[3], rank));

  norma::Shape shape;
  double count = 1;
  for (int axis = 0; axis < rank; ++axis) {
    const auto size = read_word("a size");
    shape.push_back(std::int64_t{size[0]} << 24 | size[1] << 16 | size[2] << 8 | size[3]);
    count *= static_cast<double>(shape[-1]);
  }
  if (count == 0 || count > kMaxSampleBytes) {
    refuse(path, fmt::format("claims shape {}, but needs from 1 to {} values", shape, kMaxSampleBytes));
  }
  const std::int64_t left = file.bytes_left(shape.numel());
  if (left > shape.numel()) refuse(path, "has more data than its header says");
  require_bytes(left, shape.numel(), "values");
  norma::Tensor values = norma::empty(shape, {norma::DType::u8});
  require_bytes(file.read(values.data_ptr(), left), left, "values");
  return values;
}

}  // namespace example
