// The training loop of all three trainers.
#pragma once

#include <norma/optim.hpp>
#include <optional>

#include "examples/apps/trainer/folder.hpp"
#include "examples/apps/trainer/program.hpp"
#include "examples/apps/trainer/task.hpp"

namespace example {

class Run {
 public:
  /// Claims --out. With --resume it takes the checkpoint's settings, so the data and the model are made after it.
  explicit Run(Program& program);

  /// How the checkpoint's data became samples. Empty for a new run.
  const std::string& stored_recipe() const { return state_.data.recipe; }
  /// Trains to the last epoch, and saves on the way. Leaves the model ready to be applied.
  const Checkpoint& train(const Task& task);

 private:
  void fit_batch(std::int64_t samples);
  void begin(const Task& task, norma::optim::Optimizer& optimizer, std::int64_t last_step);
  void require_ranks_alike(const Task& task);
  norma::Tensor order_of_epoch(const Task& task, bool is_new);
  Metrics evaluate(const Task& task);
  void require_finite(const Task& task, const Metrics& metrics) const;
  void save(const Task& task, const norma::optim::Optimizer& optimizer);
  void write_reports(const Task& task) const;

  Program& program_;
  std::optional<RunFolder> folder_;  // on the first rank
  Checkpoint state_;
};

}  // namespace example
