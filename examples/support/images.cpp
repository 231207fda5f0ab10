#include "examples/support/images.hpp"

#include <algorithm>
#include <norma/format.hpp>
#include <norma/ops.hpp>

#include "examples/support/idx.hpp"

namespace example {
namespace {

using namespace norma;
using std::filesystem::path;

/// Some unpackers write "images.idx3-ubyte" for "images-idx3-ubyte".
path find_idx(const path& folder, const std::string& stem, int rank) {
  const auto name = [&](char mark, const char* ending) {
    return folder / fmt::format("{}{}idx{}-ubyte{}", stem, mark, rank, ending);
  };
  std::error_code error;
  for (const path& candidate : {name('-', ""), name('-', ".gz"), name('.', ""), name('.', ".gz")}) {
    if (exists(candidate, error) && !is_directory(candidate, error)) return candidate;
  }
  throw Error(
      fmt::format("{:?} is missing, with or without .gz{}. Name a folder of IDX files with --data, or install "
                  "the package dataset-fashion-mnist",
                  name('-', "").string(), is_directory(folder, error) ? "" : ": there is no such folder"));
}

Images read_part(const path& folder, const std::string& part, const Images* like) {
  const path images_file = find_idx(folder, part + "-images", 3);
  const path labels_file = find_idx(folder, part + "-labels", 1);
  Images images{read_idx(images_file, 3), read_idx(labels_file, 1)};
  if (images.labels.size(0) != images.size()) {
    throw Error(fmt::format("{:?} has {} labels, but needs one for each of the {} images of {:?}", labels_file.string(),
                            images.labels.size(0), images.size(), images_file.string()));
  }
  if (like != nullptr && images.pixels.shape().with(0, like->size()) != like->pixels.shape()) {
    throw Error(fmt::format("{:?} has shape {}, but needs images of the size of the training images, {}",
                            images_file.string(), images.pixels.shape(), like->pixels.shape()));
  }
  return images;
}

/// IDX files hold no names.
std::vector<std::string> class_names(const path& folder, int count) {
  if (count == 10 && folder.string().find("fashion") != std::string::npos) {
    return {"T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Boot"};
  }
  std::vector<std::string> names(count);
  for (int label = 0; label < count; ++label) names[label] = std::to_string(label);
  return names;
}

}  // namespace

Batch Images::batch(const Tensor& indices) const {
  return {index_select(pixels, 0, indices).reshape({-1, features()}) / 255, index_select(labels, 0, indices)};
}

ImageSet read_idx_folder(const path& folder, Device device) {
  const Images train = read_part(folder, "train", nullptr);
  const Images test = read_part(folder, "t10k", &train);
  const int classes = std::max(max(train.labels).item<int>(), max(test.labels).item<int>()) + 1;
  const auto moved = [&](const Images& images) { return Images{images.pixels.to(device), images.labels.to(device)}; };
  return {moved(train), moved(test), class_names(folder, classes)};
}

}  // namespace example
