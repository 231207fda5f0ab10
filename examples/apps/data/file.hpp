#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

struct gzFile_s;

namespace example {

/// Refuses what is missing, and what reading could wait on for ever: a pipe or a device.
void require_regular_file(const std::filesystem::path& path);

/// A file that is unpacked as it is read, if it is gzipped.
class File {
 public:
  explicit File(std::filesystem::path path);

  /// Returns how many bytes there were: fewer than `count` only at the end.
  std::int64_t read(void* bytes, std::int64_t count);
  /// The bytes left to read, or some number above `most`. This keeps nothing in memory, so a reader can refuse a file
  /// before it allocates. It also checks the gzip checksum.
  std::int64_t bytes_left(std::int64_t most);

 private:
  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
};

}  // namespace example
