#include "examples/apps/gpt/corpus.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "examples/apps/data/text.hpp"
#include "examples/apps/trainer/checkpoint.hpp"

namespace example {
namespace {

using namespace norma;
namespace fs = std::filesystem;

constexpr int64_t kMostBytes = int64_t{4} << 30;
constexpr int64_t kMostValidationBytes = 128 << 10;  // they are read at each checkpoint

[[noreturn]] void refuse(const fs::path& path, std::string_view cause) {
  throw Error(fmt::format("{:?} cannot be read: {}", path.string(), cause));
}

int64_t size_of_file(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error) refuse(path, error.message());
  if (!is_regular_file(status)) refuse(path, "it needs to be a plain file, and no folder, pipe or device");
  return static_cast<int64_t>(file_size(path));
}

void read_part(const fs::path& path, int64_t first, int64_t count, void* into) {
  std::ifstream file(path, std::ios::binary);
  if (!file) refuse(path, std::strerror(errno));
  if (!file.seekg(first).read(static_cast<char*>(into), count)) refuse(path, "it ends before its size");
}

}  // namespace

Corpus::Corpus(const fs::path& path, int64_t context, Device device) : context_(context) {
  const int64_t size = size_of_file(path);
  if (size > kMostBytes) {
    throw Error(fmt::format("{:?} has {} bytes, but may have at most {} GiB", path.string(), size, kMostBytes >> 30));
  }
  // One window to validate, and one with room to move to train on.
  if (const int64_t least = 3 * context + 1; size < least) {
    throw Error(
        fmt::format("{:?} has {} bytes, but --context {} needs at least {}", path.string(), size, context, least));
  }
  training_bytes_ = size - std::max(std::min(size / 10, kMostValidationBytes), context + 1);
  const Tensor bytes = empty(size, {DType::u8});
  read_part(path, 0, size, bytes.data_ptr());
  digest_ = digest_of({bytes});
  bytes_ = bytes.to(device);
  places_ = arange(context + 1, {DType::i64, device});
}

std::string Corpus::summary() const {
  return fmt::format("{} bytes for training, {} for validation", training_bytes_, bytes_.numel() - training_bytes_);
}

Tensor Corpus::shuffle() const {
  const auto context = static_cast<double>(context_);
  const Tensor offsets = (rand(epoch_size(), {DType::f64, bytes_.device()}) * context).to(DType::i64);
  return randperm(epoch_size(), bytes_.device()) * context + offsets;
}

Tensor Corpus::validation_starts() const {
  const int64_t count = (bytes_.numel() - training_bytes_ - 1) / context_;
  return arange(count, places_.options()) * static_cast<double>(context_) + static_cast<double>(training_bytes_);
}

Tensor Corpus::windows(const Tensor& starts) const {
  return index_select(bytes_, 0, starts.reshape({-1, 1}) + places_).to(DType::i64);
}

std::string warning_about_bytes(const fs::path& path) {
  constexpr int64_t kChecked = 1 << 16;
  std::string start(std::min(size_of_file(path), kChecked + 3), '\0');  // with the rest of the last character
  read_part(path, 0, std::ssize(start), start.data());
  const auto warning = [&](const char* kind, const char* remedy) {
    return fmt::format("warning: {:?} is {}, and the model gets its bytes as they are. For text, {}\n", path.string(),
                       kind, remedy);
  };
  if (start.starts_with("\x1f\x8b")) return warning("gzipped", "unpack it with gunzip");
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) return warning("UTF-16", "save it as UTF-8");
  const bool is_utf8 = utf8_length(start) >= std::min<std::size_t>(start.size(), kChecked);
  if (is_utf8 && start.find('\0') == std::string::npos) return "";
  return warning("not UTF-8 text", "unpack it or save it as UTF-8");
}

std::string end_of_file(const fs::path& path, int64_t count) {
  const int64_t size = size_of_file(path);
  std::string text(std::min(size, count), '\0');
  read_part(path, size - std::ssize(text), std::ssize(text), text.data());
  return text;
}

}  // namespace example
