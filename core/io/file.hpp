// Whole-or-nothing output and checked input. Each error names the operation and the file.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace norma::io {

/// Users' text for a message: escaped, and cut short if it is long.
std::string quote(std::string_view text);

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// A regular file, read from its start.
class InputFile {
 public:
  InputFile(std::string_view op, std::filesystem::path path);

  std::uint64_t size() const { return size_; }
  /// Reads the next `count` bytes.
  void read(char* bytes, std::size_t count);
  [[noreturn]] void refuse(std::string_view cause) const;

 private:
  std::string_view op_;
  std::filesystem::path path_;
  Descriptor file_;
  std::uint64_t size_ = 0;
};

/// A file that takes the place of `path` at commit(), and leaves nothing behind without it.
/// The draft has a fixed name, so that the next writer clears what a killed one left. Its lock tells a live writer's
/// draft from such a leftover, and makes the writers of one path take turns.
class Replacement {
 public:
  Replacement(std::string_view op, std::filesystem::path path);
  ~Replacement();
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;

  void write(std::string_view bytes);
  void commit();

 private:
  void find_target();
  void create_draft();
  bool lock_draft(const Descriptor& file) const;
  [[noreturn]] void refuse(std::string_view cause) const;

  std::string_view op_;
  std::filesystem::path path_, target_, draft_;
  std::optional<struct stat> old_file_;
  Descriptor file_;  // of the draft, until it is renamed
};

}  // namespace norma::io
