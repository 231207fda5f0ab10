// A run's tables and charts, as the contents of their files.
#pragma once

#include <map>

#include "examples/apps/trainer/checkpoint.hpp"

namespace example {

/// `held_out` is what the data beside the training data is called.
std::string metrics_csv(const std::vector<Metrics>& history, const std::string& held_out);
std::string curves_svg(const std::vector<Metrics>& history, const std::string& held_out);

class Confusion {
 public:
  Confusion(const std::vector<int>& labels, const std::vector<int>& predicted, std::vector<std::string> class_names);

  /// A row for each pair of a true and a predicted class that occurs.
  std::string csv() const;
  /// The matrix. Of many classes, it has those that are confused most.
  std::string svg() const;

 private:
  std::vector<int> shown_classes() const;

  std::vector<std::string> names_;
  std::map<std::pair<int, int>, std::int64_t> counts_;  // by the true and the predicted class
  std::vector<std::int64_t> totals_;                    // by the true class
};

}  // namespace example
