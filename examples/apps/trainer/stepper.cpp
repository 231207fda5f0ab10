#include "examples/apps/trainer/stepper.hpp"

#include <norma/norma.hpp>

namespace example {

using namespace norma;

Stepper::Stepper(const Task& task, optim::Optimizer& optimizer, const World& world)
    : task_(task),
      optimizer_(optimizer),
      world_(world),
      parallel_(world, task.model),
      loss_sum_(zeros({}, {DType::f64, world.device()})) {}

Stepper::Sized Stepper::make_step(int64_t batch) {
  const Share share = world_.share(batch);
  const Tensor samples = empty(share.size(), {DType::i64, world_.device()});
  Graph graph([this, share, samples] {
    optimizer_.zero_grad();
    Tape tape;
    Tensor loss;
    if (share.size() > 0) {  // a short batch may not reach every rank
      const Scored scored = task_.score_training(samples);
      loss = cross_entropy(scored.logits, scored.labels);
      loss_sum_.copy_from(loss_sum_ + loss.detach() * static_cast<double>(share.size()));
    }
    parallel_.backward(tape, loss, share.weight);
    optimizer_.step();
  });
  return {share, samples, std::move(graph)};
}

void Stepper::step(const Tensor& batch) {
  if (!steps_.contains(batch.numel())) steps_.emplace(batch.numel(), make_step(batch.numel()));
  Sized& sized = steps_.at(batch.numel());
  sized.samples.copy_from(batch.slice(0, sized.share.begin, sized.share.end));
  sized.graph();
  samples_seen_ += batch.numel();
}

double Stepper::running_loss() const { return loss_sum_.item<double>() / static_cast<double>(samples_seen_); }

double Stepper::take_loss() {
  const Tensor total = loss_sum_.to(Device::cpu());
  world_.all_reduce(total);
  const double loss = total.item<double>() / static_cast<double>(samples_seen_);
  loss_sum_.fill(0);
  samples_seen_ = 0;
  return loss;
}

}  // namespace example
