#pragma once

#include <norma/graph.hpp>
#include <norma/optim.hpp>

#include "examples/apps/trainer/ranks.hpp"
#include "examples/apps/trainer/task.hpp"

namespace example {

/// Takes training steps, each on this rank's share of a batch, with no wait for the device.
class Stepper {
 public:
  Stepper(const Task& task, norma::optim::Optimizer& optimizer, const World& world);
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;

  /// Every rank passes the same samples.
  void step(const norma::Tensor& batch);
  /// The mean over the samples since the last take_loss, where there is one rank.
  double running_loss() const;
  /// The mean over those samples on all ranks.
  double take_loss();

 private:
  /// A graph reads and writes the same tensors in each step, so each size of batch has its own.
  struct Sized {
    Share share;
    norma::Tensor samples;
    norma::Graph graph;
  };
  Sized make_step(std::int64_t batch);

  const Task& task_;
  norma::optim::Optimizer& optimizer_;
  const World& world_;
  DataParallel parallel_;
  norma::Tensor loss_sum_;
  std::int64_t samples_seen_ = 0;
  std::map<std::int64_t, Sized> steps_;
};

}  // namespace example
