#include "examples/apps/trainer/folder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <norma/error.hpp>

namespace example {
namespace {

namespace fs = std::filesystem;

constexpr std::array kFinalReports = {kConfusionChart, kConfusionTable, kSheetFile};
constexpr std::array kFiles = {kCheckpointFile, kMetricsFile,    kCurvesFile,
                               kConfusionChart, kConfusionTable, kSheetFile};

[[noreturn]] void refuse_to_write(const fs::path& path, std::string_view cause) {
  throw norma::Error(fmt::format("{:?} cannot be written: {}", path.string(), cause));
}

}  // namespace

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  create_directories(path_, error);
  if (error) refuse_to_write(path_, error.message());
  if (access(path_.c_str(), W_OK) != 0) refuse_to_write(path_, std::strerror(errno));
  for (const char* name : kFiles) {
    if (is_directory(path_ / name, error)) refuse_to_write(path_ / name, "it is a folder");
  }
  descriptor_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor_ < 0) refuse_to_write(path_, std::strerror(errno));
  // Any other failure means a file system without locks, where a run goes on unguarded.
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(descriptor_);
    refuse_to_write(path_, "another run is using it; wait for that one, or name another folder with --out");
  }
}

RunFolder::~RunFolder() { close(descriptor_); }

void RunFolder::require_unused() const {
  for (const char* name : kFiles) {
    if (!exists(path_ / name)) continue;
    throw norma::Error(fmt::format("{:?} exists already; {}replace it with --overwrite, or name another --out",
                                   (path_ / name).string(), name == kFiles[0] ? "go on with --resume, " : ""));
  }
}

void RunFolder::remove_final_reports() const {
  for (const char* name : kFinalReports) remove(path_ / name);
}

}  // namespace example
