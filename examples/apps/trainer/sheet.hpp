#pragma once

#include "examples/apps/data/dataset.hpp"

namespace example {

/// A PNG of the first images, each over its predicted class. A wrong one has a red frame, and its true
/// class on a second line.
std::string sheet_png(const Samples& images, const std::vector<int>& predicted,
                      const std::vector<std::string>& class_names);

}  // namespace example
