#include <zlib.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "examples/apps/data/readers.hpp"

namespace example {

using std::int64_t;

void require_regular_file(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::file_status found = status(path, error);
  if (error) refuse(path, "cannot be opened: {}", error.message());
  if (is_directory(found)) refuse(path, "is a folder, but needs to be a file");
  if (!is_regular_file(found)) refuse(path, "is a pipe or a device, but needs to be a file");
}

File::File(std::filesystem::path path) : path_(std::move(path)), file_(nullptr, gzclose) {
  require_regular_file(path_);
  file_.reset(gzopen(path_.c_str(), "rb"));
  if (!file_) refuse(path_, "cannot be opened: {}", std::strerror(errno));
}

int64_t File::read(void* bytes, int64_t count) {
  const auto got = static_cast<int64_t>(gzfread(bytes, 1, count, file_.get()));
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_MEM_ERROR) throw std::bad_alloc();
  if (status == Z_ERRNO) refuse(path_, "cannot be read: {}", std::strerror(errno));
  if (status == Z_BUF_ERROR) refuse(path_, "is cut off: its gzip data has no end");
  if (status != Z_OK) refuse(path_, "is damaged: its gzip data is not valid");
  return got;
}

int64_t File::bytes_left(int64_t most) {
  const int64_t start = gztell(file_.get());
  if (gzdirect(file_.get()) == 1) return static_cast<int64_t>(file_size(path_)) - start;
  std::array<char, 1 << 16> block;
  int64_t left = 0;
  for (int64_t got = 1; got > 0 && left <= most; left += got) {
    if (left > kGzipAllowance && left / kMaxGzipRatio > gzoffset(file_.get())) {
      refuse(path_, "unpacks to more than {} times its size. If it is sound, unpack it with gunzip", kMaxGzipRatio);
    }
    got = read(block.data(), block.size());
  }
  gzseek(file_.get(), start, SEEK_SET);
  return left;
}

}  // namespace example
