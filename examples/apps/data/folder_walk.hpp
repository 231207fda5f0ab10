// Finds the images in folders, in the same order on every file system.
#pragma once

#include <set>

#include "examples/apps/data/text.hpp"

namespace example {

using Paths = std::vector<std::filesystem::path>;

class FolderWalk {
 public:
  struct Entries {
    Paths folders, files;
  };

  /// Sorted by name, and without what is hidden.
  Entries list(const std::filesystem::path& folder);
  /// At any depth. Follows links, and refuses one that leads to a folder for the second time.
  Paths images(const std::filesystem::path& folder);

  void pass_over(const std::filesystem::path& entry) { passed_over_.push_back(quote_path(entry)); }
  void report(Notes& notes) const;

 private:
  std::set<std::pair<std::uint64_t, std::uint64_t>> walked_;  // device and inode
  std::int64_t entries_ = 0;
  std::vector<std::string> passed_over_;
};

}  // namespace example
