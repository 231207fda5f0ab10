#include "examples/apps/data/folder_walk.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>

#include "examples/apps/data/image.hpp"
#include "examples/apps/data/limits.hpp"

namespace example {

namespace fs = std::filesystem;

FolderWalk::Entries FolderWalk::list(const fs::path& folder) {
  Entries entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::end(entry); entry.increment(error)) {
    if (++entries_ > kMaxFolderEntries) {
      refuse(folder, fmt::format("takes the data past the limit of {} files and folders", kMaxFolderEntries));
    }
    const std::string name = entry->path().filename();
    if (name.starts_with('.') || name == "__MACOSX" || name == "Thumbs.db" || name == "desktop.ini") continue;
    std::error_code broken_link;  // counts as a file, and is named as one
    (entry->is_directory(broken_link) ? entries.folders : entries.files).push_back(entry->path());
  }
  if (error) refuse(folder, fmt::format("cannot be read: {}", error.message()));
  for (Paths* paths : {&entries.folders, &entries.files}) {
    std::ranges::sort(*paths, {}, [](const fs::path& path) -> const std::string& { return path.native(); });
  }
  return entries;
}

Paths FolderWalk::images(const fs::path& folder) {
  Paths images, folders = {folder};
  for (std::size_t next = 0; next < folders.size(); ++next) {
    struct stat facts {};
    if (stat(folders[next].c_str(), &facts) == 0 && !walked_.emplace(facts.st_dev, facts.st_ino).second) {
      refuse(folders[next], "is reached for the second time, through a link. Remove the link");
    }
    const Entries entries = list(folders[next]);
    for (const fs::path& file : entries.files) has_image_extension(file) ? images.push_back(file) : pass_over(file);
    folders.insert(folders.end(), entries.folders.begin(), entries.folders.end());
  }
  return images;
}

void FolderWalk::report(Notes& notes) const {
  if (passed_over_.empty()) return;
  const std::size_t others = passed_over_.size() - 1;
  notes.push_back(fmt::format("passed over what is not a {} image of a class: {}{}", kImageFormats, passed_over_[0],
                              others > 0 ? fmt::format(" and {} more", others) : ""));
}

}  // namespace example
