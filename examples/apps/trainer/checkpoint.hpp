// All that a run needs to go on, and a model to be used. docs/apps/trainers.md has the format.
#pragma once

#include <filesystem>
#include <norma/tensor.hpp>

#include "examples/apps/trainer/flags.hpp"

namespace example {

/// Measured at each checkpoint. `loss` is the mean over the training samples since the one before.
struct Metrics {
  double epoch, step, loss, test_loss, test_accuracy;
};

/// What a checkpoint knows of its data. It holds no path, so the data may move.
struct DataNotes {
  std::string digest;
  std::string recipe;
  std::vector<std::string> class_names;
};

/// Of the shapes and the bytes of some tensors on the CPU.
std::string digest_of(const std::vector<norma::Tensor>& tensors);

struct Checkpoint {
  std::string program;
  Settings settings;
  DataNotes data;
  norma::StateDict model, optimizer;
  norma::Tensor random_now, random_at_epoch;  // the second drew the order of the latest epoch
  std::int64_t step = 0;                      // steps taken, in all epochs
  std::vector<Metrics> history;
};

void save_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint);
/// Throws unless the file is a whole checkpoint of `program`, in a version that this one knows.
Checkpoint load_checkpoint(const std::filesystem::path& path, const std::string& program);

/// Runs `use`, and puts any error down to damage of the checkpoint.
void blaming_checkpoint(const std::filesystem::path& path, const std::function<void()>& use);

}  // namespace example
