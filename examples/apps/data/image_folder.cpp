#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <functional>
#include <map>
#include <numeric>
#include <set>

#include "examples/apps/data/image.hpp"

namespace example {
namespace {

using std::filesystem::path;
using Paths = std::vector<path>;

/// Finds the images in folders, in the same order on every file system.
class FolderWalk {
 public:
  struct Entries {
    Paths folders, files;
  };

  /// Sorted by name, and without what is hidden.
  Entries list(const path& folder) {
    Entries entries;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      if (++entries_ > kMaxFolderEntries) {
        refuse(folder, "takes the data past the limit of {} files and folders", kMaxFolderEntries);
      }
      const std::string name = entry->path().filename();
      if (name.starts_with('.') || name == "__MACOSX" || name == "Thumbs.db" || name == "desktop.ini") continue;
      std::error_code broken_link;  // counts as a file, and is named as one
      (entry->is_directory(broken_link) ? entries.folders : entries.files).push_back(entry->path());
    }
    if (error) refuse(folder, "cannot be read: {}", error.message());
    for (Paths* paths : {&entries.folders, &entries.files}) std::ranges::sort(*paths, {}, &path::native);
    return entries;
  }

  /// At any depth. Follows links, and refuses one that leads to a folder for the second time.
  Paths images(const path& folder) {
    Paths images, folders = {folder};
    for (std::size_t next = 0; next < folders.size(); ++next) {
      struct stat facts {};
      if (stat(folders[next].c_str(), &facts) == 0 && !walked_.emplace(facts.st_dev, facts.st_ino).second) {
        refuse(folders[next], "is reached for the second time, through a link. Remove the link");
      }
      const Entries entries = list(folders[next]);
      for (const path& file : entries.files) has_image_extension(file) ? images.push_back(file) : pass_over(file);
      folders.insert(folders.end(), entries.folders.begin(), entries.folders.end());
    }
    return images;
  }

  void pass_over(const path& entry) { passed_over_.push_back(quote_path(entry)); }
  void report(Notes& notes) const {
    if (passed_over_.empty()) return;
    notes.push_back(
        fmt::format("passed over what is not a {} image of a class: {}", kImageFormats, listed(passed_over_, 1)));
  }

 private:
  std::set<std::pair<std::uint64_t, std::uint64_t>> walked_;  // device and inode
  std::int64_t entries_ = 0;
  std::vector<std::string> passed_over_;
};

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
           "cannot be read: out of memory. Free some memory, scale the images down, or set OMP_NUM_THREADS=1 to read "
           "one at a time");
  }
  if (broken == 0) return;
  std::erase(errors, "");
  throw norma::Error(fmt::format("{}{}", fmt::join(errors, "\n"), broken >= kMostNamed ? "\nThere may be more" : ""));
}

void require_size(const path& source, std::int64_t side) {
  if (side >= 1 && side <= kMaxImageSize) return;
  refuse(source, "cannot be resized to {} pixels: the size needs to be from 1 to {}", side, kMaxImageSize);
}

norma::Tensor read_images(const path& source, const Paths& files, const Recipe& recipe, const Hints& hints) {
  const norma::Shape shape{files.size(), recipe.images->channels, recipe.images->height, recipe.images->width};
  norma::Tensor x = allocate_samples(source, shape, norma::DType::u8);
  auto* bytes = static_cast<std::uint8_t*>(x.data_ptr());
  for_each_image(files, [&](std::size_t i) { read_image(files[i], recipe, hints, bytes + i * x.stride(0)); });
  return x;
}

/// Linux lets a name be any bytes.
std::string name_as_utf8(const std::string& name) { return utf8_length(name) == name.size() ? name : printable(name); }

/// The folders that hold the classes for training and for the test. The second may be empty.
std::pair<path, path> find_parts(const path& root, FolderWalk& walk, Notes& notes) {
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
  if (train.empty()) return {root, path()};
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
  std::map<std::string, int> by_key;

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
      const auto [label, is_new] = by_key.try_emplace(value_key(name), static_cast<int>(class_names.size()));
      if (is_new && known) refuse(folder, "is a class that the training part lacks");
      if (!is_new && !known) {
        refuse(folder, "and {} are two spellings of one name. Merge or rename them", quote(class_names[label->second]));
      }
      if (is_new) class_names.push_back(name);
      files.insert(files.end(), images.begin(), images.end());
      labels.resize(files.size(), label->second);
    }
    if (files.empty()) {
      refuse(part,
             "has neither IDX files nor a subfolder of {} images for each class. For a table, name the CSV file itself",
             kImageFormats);
    }
  }
};

}  // namespace

Dataset read_image_folder(const DataOptions& options, std::int64_t version) {
  require_size(options.path, options.image_size);
  Dataset dataset;
  FolderWalk walk;
  const auto [train, test] = find_parts(options.path, walk, dataset.notes);
  LabelledFiles found;
  found.add_classes(train, false, walk);
  require_class_count(train, found.class_names);
  dataset.class_names = found.class_names;

  Split split{.train_count = found.files.size()};
  if (!test.empty()) found.add_classes(test, true, walk);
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
  std::atomic<unsigned> used = 0;  // the bits of all peaks
  for_each_image(files, [&](std::size_t i) {
    const ImageSurvey image = survey_image(files[i]);
    if (image.is_colour && i < split.train_count) colour = true;
    used |= image.peak;
  });
  Recipe recipe{version, ImageRecipe{colour ? 3 : 1, options.image_size, options.image_size}};
  if (used > 0 && version > 1) recipe.images->bits = std::bit_width(used | 255);
  if (options.hints.image_bits > 0) recipe.images->bits = options.hints.image_bits;
  assign_parts(split, read_images(options.path, files, recipe, options.hints), found.labels, dataset);
  dataset.recipe = write_recipe(recipe);
  return dataset;
}

Inputs read_image_inputs(const path& source, const Recipe& recipe, const Hints& hints) {
  require_size(source, std::max(recipe.images->height, recipe.images->width));
  Inputs inputs{.source = "file"};
  FolderWalk walk;
  std::error_code error;
  const Paths files = is_directory(source, error) ? walk.images(source) : Paths{source};
  if (files.empty()) refuse(source, "has no {} images", kImageFormats);
  walk.report(inputs.notes);
  inputs.samples.x = read_images(source, files, recipe, hints);
  for (const path& file : files) inputs.names.push_back(name_as_utf8(file));
  return inputs;
}

}  // namespace example
