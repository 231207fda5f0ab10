// Runs the trainers as a user does, on small data in a temporary folder.
#pragma once

#include <algorithm>

#include "tests/support/folder.hpp"
#include "tests/support/test.hpp"

namespace trainers {

std::string idx(const Tensor& data);
/// The largest distance between the models of two checkpoints.
double weights_apart(const fs::path& a, const fs::path& b);

/// A shell command in the background. It is killed at the end of the test if it is still there.
class Process {
 public:
  /// With no `output` descriptor, it writes where the test does.
  explicit Process(const std::string& command, int output = -1);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// Its exit status, or minus the signal that ended it.
  int wait();
  int stop(int signal);

 private:
  int id_ = 0;
};

/// Waits for a minute at most.
bool appears(const fs::path& path);

struct Outcome {
  std::string output, errors;
  int status;

  bool says(const std::string& part) const { return status == 0 && output.find(part) != std::string::npos; }
  bool refuses(const std::string& part) const { return status == 1 && errors.find(part) != std::string::npos; }
};

#define CHECK_OUTCOME(expression, condition)                                                     \
  do {                                                                                           \
    const trainers::Outcome outcome = (expression);                                              \
    CHECK_MESSAGE(outcome.condition, outcome.output, outcome.errors, "status ", outcome.status); \
  } while (false)
#define CHECK_SAYS(expression, part) CHECK_OUTCOME(expression, says(part))
#define CHECK_REFUSES(expression, part) CHECK_OUTCOME(expression, refuses(part))

/// Small runs of each trainer on a Workspace's data, with a short last batch. A later flag beats an earlier one.
inline const std::string kMlp = "norma-mlp --device cpu --data images --hidden 16 --batch 32 --lr 0.01 --epochs 3";
inline const std::string kCnn =
    "norma-cnn --device cpu --data images --channels 8 --hidden 16 --dropout 0.2 --batch 64 --lr 0.01 --epochs 3";
inline const std::string kGpt =
    "norma-gpt --device cpu --data text.txt --context 8 --width 16 --heads 2 --layers 1 --batch 16 --lr 0.02 "
    "--epochs 2 --save-every 3 --sample 0";

/// Has `text.txt`, and IDX files in `images`: noise in which the label's row is brighter, in three classes.
/// The training files are gzipped, and the test files are not.
class Workspace : TemporaryFolder {
 public:
  Workspace();

  fs::path operator/(const std::string& name) const { return path / name; }
  fs::path checkpoint(const std::string& out = "out") const { return path / out / "checkpoint.safetensors"; }
  /// The same command, but in this folder and with the built programs on the PATH.
  std::string inside(const std::string& command) const;
  Outcome run(const std::string& command) const;
  /// Makes a run in `out` fail between its first checkpoint and the reports, and then lets the next one pass.
  Outcome run_to_first_checkpoint(const std::string& command, const std::string& out = "out") const;
};

}  // namespace trainers
