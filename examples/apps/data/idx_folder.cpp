#include <algorithm>
#include <array>
#include <norma/create.hpp>
#include <norma/format.hpp>
#include <norma/ops.hpp>

#include "examples/apps/data/file.hpp"
#include "examples/apps/data/idx.hpp"
#include "examples/apps/data/readers.hpp"
#include "examples/apps/data/split.hpp"

namespace example {
namespace {

using namespace norma;
using std::filesystem::path;

/// Some unpackers write "images.idx3-ubyte" for "images-idx3-ubyte". Gives the usual name if there is no such file.
path find_idx(const path& folder, const std::string& stem, int rank) {
  const auto name = [&](char mark, const char* ending) {
    return folder / fmt::format("{}{}idx{}-ubyte{}", stem, mark, rank, ending);
  };
  std::error_code error;
  for (const path& candidate : {name('-', ""), name('-', ".gz"), name('.', ""), name('.', ".gz")}) {
    if (exists(candidate, error) && !is_directory(candidate, error)) return candidate;
  }
  return name('-', "");
}

bool is_there(const path& file) {
  std::error_code error;
  return exists(file, error);
}

struct PartFiles {
  PartFiles(const path& folder, const std::string& part)
      : images(find_idx(folder, part + "-images", 3)), labels(find_idx(folder, part + "-labels", 1)) {}
  bool any() const { return is_there(images) || is_there(labels); }

  path images, labels;
};

Tensor read_images(const path& file, const ImageRecipe* like) {
  const Tensor pixels = read_idx(file, 3);
  if (like != nullptr && (pixels.size(1) != like->height || pixels.size(2) != like->width)) {
    refuse(file, fmt::format("has shape {}, but needs images of the size of the training images, {} by {}",
                             pixels.shape(), like->height, like->width));
  }
  return pixels.reshape({-1, 1, pixels.size(1), pixels.size(2)});
}

Samples read_part(const PartFiles& files, const ImageRecipe* like) {
  for (const path& file : {files.images, files.labels}) {
    if (!is_there(file)) refuse(file, "is missing, with or without .gz");
  }
  Samples part{read_images(files.images, like), read_idx(files.labels, 1).to(DType::i32)};
  if (part.labels.size(0) != part.size()) {
    refuse(files.labels, fmt::format("has {} labels, but needs one for each of the {} images of {}",
                                     part.labels.size(0), part.size(), quote_path(files.images)));
  }
  return part;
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

bool has_idx_files(const path& folder) { return PartFiles(folder, "train").any() || PartFiles(folder, "t10k").any(); }

bool is_idx_file(const path& file) {
  std::error_code error;
  std::array<char, 3> start{};
  // The third byte is the type, from 8 up. Icons and videos also start with two zeros.
  return is_regular_file(file, error) && File(file).read(start.data(), 3) == 3 && start[0] == 0 && start[1] == 0 &&
         start[2] >= 8;
}

Dataset read_idx_folder(const DataOptions& options) {
  Dataset dataset{read_part(PartFiles(options.path, "train"), nullptr)};
  const ImageRecipe recipe{1, dataset.train.x.size(2), dataset.train.x.size(3)};
  dataset.recipe = write_recipe(recipe);
  int last_class = max(dataset.train.labels).item<int>();
  if (const PartFiles test(options.path, "t10k"); test.any()) {
    dataset.test = read_part(test, &recipe);
    last_class = std::max(last_class, max(dataset.test.labels).item<int>());
  }
  dataset.class_names = class_names(options.path, last_class + 1);
  if (!dataset.test.x.defined()) {
    const std::vector<int> labels = dataset.train.labels.to_vector<int>();
    const Split split = split_by_class(options.path, labels, options.seed, dataset);
    assign_parts(split, index_select(dataset.train.x, 0, from_vector(split.order, labels.size())), labels, dataset);
  }
  return dataset;
}

Inputs read_idx_inputs(const path& file, const ImageRecipe& recipe) {
  const Tensor grey = read_images(file, &recipe);
  Inputs inputs{{grey.expand({-1, recipe.channels, -1, -1}).contiguous()}, "index"};
  for (std::int64_t index = 0; index < grey.size(0); ++index) inputs.names.push_back(std::to_string(index));
  return inputs;
}

}  // namespace example
