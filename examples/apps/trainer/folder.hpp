#pragma once

#include <filesystem>

namespace example {

// The files of a run.
inline constexpr const char* kCheckpointFile = "checkpoint.safetensors";
inline constexpr const char* kMetricsFile = "metrics.csv";
inline constexpr const char* kCurvesFile = "curves.svg";
inline constexpr const char* kConfusionChart = "confusion.svg";
inline constexpr const char* kConfusionTable = "confusion.csv";
inline constexpr const char* kSheetFile = "predictions.png";

/// The right to write a run's files in a folder. One process has it at a time, and loses it however it ends.
class RunFolder {
 public:
  /// Makes the folder, or throws now what writing would throw after a long run.
  explicit RunFolder(std::filesystem::path path);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  /// Throws if one of a run's files is there.
  void require_unused() const;
  /// For after a new checkpoint: the reports that only a finished run writes describe another model.
  void remove_final_reports() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace example
