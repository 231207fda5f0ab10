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

/// What the user says about data that can be read in two ways, with one flag for each field. Where a field is empty or
/// 0, the data has to settle the matter, and is refused if it does not.
struct Hints {
  std::string encoding = "UTF-8";    // iconv's name for that of a file with no byte order mark
  std::string header;                // "yes" or "no"
  std::string decimal;               // "point" or "comma"
  std::string units;                 // "ignore" if 22% is 22, or "fraction" if it is 0.22
  std::string letter_case;           // "keep" or "ignore"
  std::string na_labels;             // "class" or "skip"
  std::vector<std::string> missing;  // more cells that stand for no number
  std::vector<std::string> text;     // columns that hold categories, though they have numbers
  int image_bits = 0;                // that 16-bit images use
};

struct DataOptions {
  std::filesystem::path path;
  std::string label;       // the column of a CSV file that holds the classes
  int image_size = 32;     // the images of a folder are resized to this width and height
  std::uint64_t seed = 0;  // of the split, where the data has no test part
  Hints hints;
  std::string recipe;  // that of the run, if it resumes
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
Inputs read_inputs(const std::filesystem::path& path, const std::string& recipe, const Hints& hints = {});

}  // namespace example
