#include <endian.h>

#include <algorithm>
#include <array>
#include <norma/create.hpp>
#include <norma/format.hpp>
#include <norma/ops.hpp>

#include "examples/apps/data/readers.hpp"

namespace example {
namespace {

using namespace norma;
using std::filesystem::path;

/// Empty if there is no such file. Some unpackers write "images.idx3-ubyte" for "images-idx3-ubyte".
path find_idx(const path& folder, const std::string& stem, int rank) {
  std::error_code error;
  for (const char* form : {"{}-idx{}-ubyte", "{}-idx{}-ubyte.gz", "{}.idx{}-ubyte", "{}.idx{}-ubyte.gz"}) {
    path file = folder / fmt::format(fmt::runtime(form), stem, rank);
    if (exists(file, error) && !is_directory(file, error)) return file;
  }
  return {};
}

bool has_part(const path& folder, const std::string& part) {
  return !find_idx(folder, part + "-images", 3).empty() || !find_idx(folder, part + "-labels", 1).empty();
}

Tensor read_images(const path& file, const ImageRecipe* like) {
  const Tensor pixels = read_idx(file, 3);
  if (like != nullptr && (pixels.size(1) != like->height || pixels.size(2) != like->width)) {
    refuse(file, "has shape {}, but needs images of the size of the training images, {} by {}", pixels.shape(),
           like->height, like->width);
  }
  return pixels.reshape({-1, 1, pixels.size(1), pixels.size(2)});
}

Samples read_part(const path& folder, const std::string& name, const ImageRecipe* like) {
  const path images = find_idx(folder, name + "-images", 3), labels = find_idx(folder, name + "-labels", 1);
  if (images.empty()) refuse(folder / (name + "-images-idx3-ubyte"), "is missing, with or without .gz");
  if (labels.empty()) refuse(folder / (name + "-labels-idx1-ubyte"), "is missing, with or without .gz");
  Samples part{read_images(images, like), read_idx(labels, 1).to(DType::i32)};
  if (part.labels.size(0) == part.size()) return part;
  refuse(labels, "has {} labels, but needs one for each of the {} images of {}", part.labels.size(0), part.size(),
         quote_path(images));
}

}  // namespace

Tensor read_idx(const path& source, int rank) {
  File file(source);
  const auto require_bytes = [&](std::int64_t got, std::int64_t needed, std::string_view part) {
    if (got < needed) refuse(source, "is cut off: it has {} bytes of {}, but needs {}", got, part, needed);
  };
  std::array<std::uint8_t, 4> magic{};
  require_bytes(file.read(magic.data(), 4), 4, "magic number");
  if (magic[0] != 0 || magic[1] != 0)
    refuse(source, "is not an IDX file: it starts with {:02x}", fmt::join(magic, " "));
  if (magic[2] != 8) refuse(source, "holds IDX type {:#04x}, but needs unsigned bytes, 0x08", magic[2]);
  if (magic[3] != rank) refuse(source, "has {} axes, but needs {}", magic[3], rank);

  Shape shape;
  double count = 1;
  for (int axis = 0; axis < rank; ++axis) {
    std::uint32_t size = 0;
    require_bytes(file.read(&size, 4), 4, "a size");
    shape.push_back(be32toh(size));
    count *= static_cast<double>(shape[-1]);
  }
  if (count == 0 || count > kMaxSampleBytes) {
    refuse(source, "claims shape {}, but needs from 1 to {} values", shape, kMaxSampleBytes);
  }
  const std::int64_t left = file.bytes_left(shape.numel());
  if (left > shape.numel()) refuse(source, "has more data than its header says");
  require_bytes(left, shape.numel(), "values");
  Tensor values = empty(shape, {DType::u8});
  require_bytes(file.read(values.data_ptr(), left), left, "values");
  return values;
}

bool has_idx_files(const path& folder) { return has_part(folder, "train") || has_part(folder, "t10k"); }

bool is_idx_file(const path& file) {
  std::error_code error;
  std::array<char, 3> start{};
  // The third byte is the type, from 8 up. Icons and videos also start with two zeros.
  return is_regular_file(file, error) && File(file).read(start.data(), 3) == 3 && start[0] == 0 && start[1] == 0 &&
         start[2] >= 8;
}

Dataset read_idx_folder(const DataOptions& options) {
  Dataset dataset{read_part(options.path, "train", nullptr)};
  const ImageRecipe recipe{1, dataset.train.x.size(2), dataset.train.x.size(3)};
  dataset.recipe = write_recipe({.images = recipe});
  int last_class = max(dataset.train.labels).item<int>();
  if (has_part(options.path, "t10k")) {
    dataset.test = read_part(options.path, "t10k", &recipe);
    last_class = std::max(last_class, max(dataset.test.labels).item<int>());
  }
  // IDX files hold no names.
  for (int label = 0; label <= last_class; ++label) dataset.class_names.push_back(std::to_string(label));
  if (last_class == 9 && options.path.native().find("fashion") != std::string::npos) {
    dataset.class_names = {"T-shirt", "Trouser", "Pullover", "Dress", "Coat",
                           "Sandal",  "Shirt",   "Sneaker",  "Bag",   "Boot"};
  }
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
