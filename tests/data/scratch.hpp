// Files for a test of the readers.
#pragma once

#include <zlib.h>

#include "examples/apps/data/dataset.hpp"
#include "tests/support/folder.hpp"
#include "tests/support/test.hpp"

namespace data_test {

using namespace example;
using Strings = std::vector<std::string>;

struct Scratch : TemporaryFolder {
  fs::path write(const std::string& name, std::string_view bytes) const {
    checks::write(path / name, bytes);
    return path / name;
  }

  /// Adds a member to the file, which unpacks as all its members in a row.
  fs::path append_gzip(const std::string& name, std::string_view bytes) const {
    gzFile file = gzopen((path / name).c_str(), "ab");
    gzfwrite(bytes.data(), 1, bytes.size(), file);
    gzclose(file);
    return path / name;
  }

  Dataset table(std::string_view text, const Hints& hints = {}, std::uint64_t seed = 0) const {
    return read_dataset({.path = write("table.csv", text), .label = "label", .seed = seed, .hints = hints});
  }

  Tensor inputs(std::string_view bytes, const std::string& recipe, const Hints& hints = {}) const {
    return read_inputs(write("new", bytes), recipe, hints).samples.x;
  }
};

/// line(0), line(1) and so on, each with its line end.
inline std::string lines(int count, const std::function<std::string(int)>& line) {
  std::string text;
  for (int i = 0; i < count; ++i) text += line(i) + "\n";
  return text;
}

}  // namespace data_test

#define CHECK_NOTE(data, text)                                                  \
  do {                                                                          \
    const std::string notes = fmt::format("{}", fmt::join((data).notes, "\n")); \
    CHECK_MESSAGE(notes.find(text) != std::string::npos, notes);                \
  } while (false)
