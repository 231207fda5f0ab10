#pragma once

#include <filesystem>
#include <norma/tensor.hpp>
#include <string>
#include <vector>

namespace example {

struct Batch {
  norma::Tensor x;  // f32 [count, features], from 0 to 1
  norma::Tensor labels;
};

struct Images {
  norma::Tensor pixels;  // u8 [count, height, width]
  norma::Tensor labels;  // u8 [count]

  std::int64_t size() const { return pixels.size(0); }
  std::int64_t features() const { return pixels.size(1) * pixels.size(2); }
  Batch batch(const norma::Tensor& indices) const;
};

struct ImageSet {
  Images train, test;
  std::vector<std::string> class_names;
};

/// Reads train-images-idx3-ubyte, train-labels-idx1-ubyte and the two t10k files, each gzipped or not.
ImageSet read_idx_folder(const std::filesystem::path& folder, norma::Device device);

}  // namespace example
