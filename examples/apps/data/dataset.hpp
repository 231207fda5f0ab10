// What the classifiers learn from: IDX files, a CSV file, or a folder of images. docs/apps/data.md has the rules.
#pragma once

#include <filesystem>
#include <norma/tensor.hpp>
#include <string>
#include <vector>

namespace example {

struct Samples {
  norma::Tensor x;       // u8 [count, channels, height, width] of images, or f32 [count, features] of a table
  norma::Tensor labels;  // i32 [count]; undefined for inputs that are to be predicted

  std::int64_t size() const { return x.size(0); }
  bool are_images() const { return x.rank() == 4; }
  /// Some samples as a model takes them: f32, and images from 0 to 1.
  norma::Tensor inputs(const norma::Tensor& indices) const;
};

struct DataOptions {
  std::filesystem::path path;
  std::string label;       // the column of a CSV file that holds the classes
  int image_size = 32;     // the images of a folder are resized to this width and height
  std::uint64_t seed = 0;  // of the split, where the data has no test part
};

/// All on the CPU.
struct Dataset {
  Samples train, test;
  std::vector<std::string> class_names;  // UTF-8
  std::string recipe;                    // JSON: how read_inputs makes new data into samples like these
  std::vector<std::string> notes;        // lines for the user, safe to print: what was filled in or passed over
};

Dataset read_dataset(const DataOptions& options);

struct Inputs {
  Samples samples;
  std::string source;              // what `names` are: "line", "file" or "index"
  std::vector<std::string> names;  // UTF-8, one for each sample
  std::vector<std::string> notes;
};

/// New data for a trained model: a CSV file, an image, a folder of images, or an IDX file of images.
Inputs read_inputs(const std::filesystem::path& path, const std::string& recipe);

}  // namespace example
