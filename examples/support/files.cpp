#include "examples/support/files.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <norma/error.hpp>

namespace example {
namespace {

[[noreturn]] void refuse(const std::filesystem::path& path, std::string_view cause) {
  throw norma::Error(fmt::format("{:?} cannot be written: {}", path.string(), cause));
}

}  // namespace

std::filesystem::path writable_file(const std::filesystem::path& folder, std::string_view name) {
  std::filesystem::path path = folder / name;
  std::error_code error;
  create_directories(folder, error);
  if (error) refuse(path, error.message());
  if (access(folder.c_str(), W_OK) != 0) refuse(path, std::strerror(errno));
  if (is_directory(path, error)) refuse(path, "it is a folder");
  return path;
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  const std::string beside = fmt::format("{}.{}.tmp", path.string(), getpid());
  std::FILE* file = std::fopen(beside.c_str(), "wb");
  if (file == nullptr) refuse(path, std::strerror(errno));
  const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() && std::fflush(file) == 0 &&
                       fsync(fileno(file)) == 0;
  if (std::fclose(file) == 0 && written && std::rename(beside.c_str(), path.c_str()) == 0) return;
  const int cause = errno;
  std::remove(beside.c_str());
  refuse(path, std::strerror(cause));
}

}  // namespace example
