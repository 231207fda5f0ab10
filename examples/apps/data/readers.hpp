// The kinds of data that dataset.cpp chooses among, and what their readers share.
#pragma once

#include <memory>
#include <span>

#include "examples/apps/data/dataset.hpp"
#include "examples/apps/data/limits.hpp"
#include "examples/apps/data/recipe.hpp"
#include "examples/apps/data/text.hpp"

struct gzFile_s;

namespace example {

/// Reads an IDX file of unsigned bytes with `rank` axes, gzipped or not. An error names the file and the cause.
norma::Tensor read_idx(const std::filesystem::path& path, int rank);
/// Whether the folder has any of the four files of MNIST.
bool has_idx_files(const std::filesystem::path& folder);
/// Whether it is a file that starts as an IDX file does.
bool is_idx_file(const std::filesystem::path& file);
Dataset read_idx_folder(const DataOptions& options);
Inputs read_idx_inputs(const std::filesystem::path& file, const ImageRecipe& recipe);

/// `recipe` is empty unless the run resumes.
Dataset read_table(const DataOptions& options, Recipe recipe);
Inputs read_table_inputs(const std::filesystem::path& file, const Recipe& recipe, const Hints& hints);

Dataset read_image_folder(const DataOptions& options, std::int64_t version);
Inputs read_image_inputs(const std::filesystem::path& file_or_folder, const Recipe& recipe, const Hints& hints);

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

/// Which samples are for training, and which for the test.
struct Split {
  std::vector<std::size_t> order;  // of all samples: those for training come first
  std::size_t train_count = 0;

  std::span<const std::size_t> train() const { return std::span(order).first(train_count); }
};

/// A fifth of each class for the test, rounded, and at least one sample of a class that has two. The result depends on
/// the seed and on which samples share a class, and on nothing else.
Split split_by_class(const std::filesystem::path& source, const std::vector<int>& labels, std::uint64_t seed,
                     Dataset& dataset);

/// Sets the two parts. `x` has its samples in the split's order, and `labels` in their own.
void assign_parts(const Split& split, const norma::Tensor& x, const std::vector<int>& labels, Dataset& dataset);

void require_class_count(const std::filesystem::path& source, const std::vector<std::string>& names);
/// An empty tensor for samples, if it is within the limit.
norma::Tensor allocate_samples(const std::filesystem::path& source, const norma::Shape& shape, norma::DType dtype);

}  // namespace example
