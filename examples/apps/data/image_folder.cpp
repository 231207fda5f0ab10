#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <numeric>

#include "examples/apps/data/folder_walk.hpp"
#include "examples/apps/data/image.hpp"
#include "examples/apps/data/limits.hpp"
#include "examples/apps/data/readers.hpp"
#include "examples/apps/data/split.hpp"

namespace example {
namespace {

using std::filesystem::path;

/// Runs on all cores. It goes on after a broken image, so that one message names many.
void for_each_image(const Paths& files, const std::function<void(std::size_t)>& body) {
  constexpr std::size_t kMostNamed = 500;
  std::vector<std::string> errors(files.size());
  std::atomic<std::size_t> broken = 0, too_large = files.size();
#pragma omp parallel for schedule(dynamic)
  for (std::size_t i = 0; i < files.size(); ++i) {
    try {
      if (broken < kMostNamed && too_large == files.size()) body(i);
    } catch (const std::bad_alloc&) {
      too_large = i;
    } catch (const std::exception& error) {
      errors[i] = error.what();
      ++broken;
    }
  }
  if (too_large < files.size()) {
    refuse(files[too_large],
           "cannot be read: out of memory. Free some memory, scale the images down, or set "
           "OMP_NUM_THREADS=1 to read one at a time");
  }
  if (broken == 0) return;
  std::erase(errors, "");
  throw norma::Error(fmt::format("{}{}", fmt::join(errors, "\n"), broken >= kMostNamed ? "\nThere may be more" : ""));
}

norma::Tensor read_images(const path& source, const Paths& files, const ImageRecipe& recipe) {
  const norma::Shape shape{files.size(), recipe.channels, recipe.height, recipe.width};
  norma::Tensor x = allocate_samples(source, shape, norma::DType::u8);
  auto* bytes = static_cast<std::uint8_t*>(x.data_ptr());
  for_each_image(files, [&](std::size_t i) { read_image(files[i], recipe, bytes + i * x.stride(0)); });
  return x;
}

/// Linux lets a name be any bytes.
std::string name_as_utf8(const std::string& name) { return utf8_length(name) == name.size() ? name : printable(name); }

struct Parts {
  path train, test;  // each holds the folders of the classes; the test part may be empty
};

Parts find_parts(const path& root, FolderWalk& walk, Notes& notes) {
  const Paths folders = walk.list(root).folders;
  // A class named "train" holds images, and a part holds folders.
  const auto find_part = [&](std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) {
      for (const path& folder : folders) {
        if (name_key(folder.filename().native()) == name && walk.list(folder).folders.size() >= 2) return folder;
      }
    }
    return path();
  };
  const path train = find_part({"train", "training"});
  if (train.empty()) return {root};
  const path test = find_part({"test", "testing", "val", "valid", "validation"});
  std::vector<std::string> others;
  for (const path& folder : folders) {
    if (folder != train && folder != test) others.push_back(quote_path(folder));
  }
  notes.push_back(fmt::format("training on {}{}{}", quote_path(train),
                              test.empty() ? "" : ", testing on " + quote_path(test),
                              others.empty() ? "" : ", and passing over " + listed(others)));
  return {train, test};
}

struct LabelledFiles {
  Paths files;
  std::vector<int> labels;
  std::vector<std::string> class_names;

  /// With `known`, each folder needs to be a class that an earlier call has added.
  void add_classes(const path& part, bool known, FolderWalk& walk) {
    const FolderWalk::Entries entries = walk.list(part);
    for (const path& file : entries.files) walk.pass_over(file);
    for (const path& folder : entries.folders) {
      const Paths images = walk.images(folder);
      if (images.empty()) {
        walk.pass_over(folder);
        continue;
      }
      const std::string name = name_as_utf8(folder.filename());
      const auto [label, is_new] = by_key_.try_emplace(value_key(name), static_cast<int>(class_names.size()));
      if (is_new && known) refuse(folder, "is a class that the training part lacks");
      if (!is_new && !known) {
        refuse(folder, fmt::format("and {} are two spellings of one name. Merge or rename them",
                                   quote(class_names[label->second])));
      }
      if (is_new) class_names.push_back(name);
      files.insert(files.end(), images.begin(), images.end());
      labels.resize(files.size(), label->second);
    }
    if (files.empty()) {
      refuse(part, fmt::format("has neither IDX files nor a subfolder of {} images for each class. For a table, name "
                               "the CSV file itself",
                               kImageFormats));
    }
  }

 private:
  std::map<std::string, int> by_key_;
};

}  // namespace

Dataset read_image_folder(const DataOptions& options) {
  if (options.image_size < 1 || options.image_size > kMaxImageSize) {
    refuse(options.path, fmt::format("cannot be resized to {} pixels: the size needs to be from 1 to {}",
                                     options.image_size, kMaxImageSize));
  }
  Dataset dataset;
  FolderWalk walk;
  const Parts parts = find_parts(options.path, walk, dataset.notes);
  LabelledFiles found;
  found.add_classes(parts.train, false, walk);
  require_class_count(parts.train, found.class_names);
  dataset.class_names = found.class_names;

  Split split{.train_count = found.files.size()};
  if (!parts.test.empty()) found.add_classes(parts.test, true, walk);
  walk.report(dataset.notes);
  if (found.files.size() == split.train_count) {
    split = split_by_class(options.path, found.labels, options.seed, dataset);
  } else {
    split.order.resize(found.files.size());
    std::iota(split.order.begin(), split.order.end(), 0);
  }
  Paths files;
  for (const std::size_t sample : split.order) files.push_back(std::move(found.files[sample]));

  std::atomic<bool> colour = false;
  for_each_image(files, [&](std::size_t i) {
    if (is_colour_image(files[i]) && i < split.train_count) colour = true;
  });
  const ImageRecipe recipe{colour ? 3 : 1, options.image_size, options.image_size};
  assign_parts(split, read_images(options.path, files, recipe), found.labels, dataset);
  dataset.recipe = write_recipe(recipe);
  return dataset;
}

Inputs read_image_inputs(const path& source, const ImageRecipe& recipe) {
  if (std::max(recipe.height, recipe.width) > kMaxImageSize) {
    refuse(source, fmt::format("cannot be resized to the model's {} by {} pixels: the limit is {}", recipe.width,
                               recipe.height, kMaxImageSize));
  }
  Inputs inputs{.source = "file"};
  FolderWalk walk;
  std::error_code error;
  const Paths files = is_directory(source, error) ? walk.images(source) : Paths{source};
  if (files.empty()) refuse(source, fmt::format("has no {} images", kImageFormats));
  walk.report(inputs.notes);
  inputs.samples.x = read_images(source, files, recipe);
  for (const path& file : files) inputs.names.push_back(name_as_utf8(file));
  return inputs;
}

}  // namespace example
