#pragma once

#include <filesystem>
#include <norma/tensor.hpp>

namespace example {

/// A file's bytes on a device, as windows of `context` bytes and the one after them. Its end is for validation.
class Corpus {
 public:
  Corpus(const std::filesystem::path& path, std::int64_t context, norma::Device device);

  std::string summary() const;
  const std::string& digest() const { return digest_; }

  std::int64_t epoch_size() const { return training_bytes_ / context_ - 1; }
  /// Where an epoch's windows start. One starts at a random place in each `context` bytes: on a fixed grid, the
  /// model would learn a text with a period from the positions alone.
  norma::Tensor shuffle() const;
  norma::Tensor validation_starts() const;
  /// i64 [starts, context + 1]
  norma::Tensor windows(const norma::Tensor& starts) const;

 private:
  std::int64_t context_, training_bytes_;
  norma::Tensor bytes_, places_;
  std::string digest_;
};

/// A line for the user if the file does not start as UTF-8 text does, and else nothing. Any bytes can be learned, but
/// packed or UTF-16 text is seldom what was meant.
std::string warning_about_bytes(const std::filesystem::path& path);

/// The last `count` bytes, or all of a shorter file.
std::string end_of_file(const std::filesystem::path& path, std::int64_t count);

}  // namespace example
