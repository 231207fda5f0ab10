#include "examples/apps/trainer/run.hpp"

#include <cmath>
#include <norma/format.hpp>
#include <norma/norma.hpp>

#include "examples/apps/trainer/progress.hpp"
#include "examples/apps/trainer/reports.hpp"
#include "examples/apps/trainer/stepper.hpp"

namespace example {
namespace {

using namespace norma;

double ratio(int64_t part, int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }

/// The shared state under a seed of the rank's own, so that dropout differs between the ranks. Rank 0 keeps the seed.
Tensor for_rank(const Tensor& state, int rank) {
  auto words = state.to_vector<int64_t>();
  words[0] ^= static_cast<int64_t>(0x9E3779B97F4A7C15 * static_cast<std::uint64_t>(rank));
  return from_vector(words, 2);
}

}  // namespace

Run::Run(Program& program) : program_(program) {
  const Options& options = program.options;
  const int ranks = program.world().size();
  program.say(fmt::format("device: {} ({}){}", program.device(), device_name(program.device()),
                          ranks == 1 ? "" : fmt::format(", the first of {} ranks", ranks)));
  if (program.rank() == 0) folder_.emplace(options.out);

  if (options.resume && exists(program.in_out(kCheckpointFile))) {
    state_ = program.open_checkpoint({"epochs"});
    return;
  }
  if (folder_ && !options.overwrite) folder_->require_unused();
  if (options.resume) program.say(fmt::format("{:?} has no checkpoint yet, so the run starts anew", options.out));
}

const Checkpoint& Run::train(const Task& task) {
  const Options& options = program_.options;
  if (state_.step == 0 && !program_.flags.given("batch")) fit_batch(task.epoch_size);
  const int64_t steps_per_epoch = (task.epoch_size - 1) / options.batch + 1;
  const int64_t last_step = steps_per_epoch * options.epochs;
  const int64_t save_every = options.save_every > 0 ? options.save_every : steps_per_epoch;
  optim::AdamW optimizer(task.model, {.lr = options.lr});
  begin(task, optimizer, last_step);
  const optim::CosineSchedule schedule = {.peak_lr = options.lr, .total_steps = last_step};
  Stepper stepper(task, optimizer, program_.world());
  Progress progress(program_, steps_per_epoch);

  // Each round goes from one checkpoint to the next and depends on state_ alone, so a resumed run does the same.
  Tensor order;
  for (int64_t& step = state_.step; step < last_step;) {
    if (const bool is_new = step % steps_per_epoch == 0; is_new || !order.defined())
      order = order_of_epoch(task, is_new);
    set_rng_state(program_.device(), for_rank(state_.random_now, program_.rank()));
    task.model.train();
    do {
      const int64_t first = step % steps_per_epoch * options.batch;
      optimizer.set_lr(schedule(step));
      stepper.step(order.slice(0, first, first + options.batch));
      progress.advance(++step, [&] { return stepper.running_loss(); });
    } while (step % steps_per_epoch % save_every != 0);
    state_.random_now = rng_state(program_.device());
    program_.world().broadcast(state_.random_now);

    Metrics metrics = evaluate(task);
    metrics.epoch = ratio(step, steps_per_epoch);
    metrics.step = static_cast<double>(step);
    metrics.loss = stepper.take_loss();
    require_finite(task, metrics);
    state_.history.push_back(metrics);
    save(task, optimizer);
    progress.report(metrics, task.held_out);
  }
  write_reports(task);
  task.model.train(false);
  return state_;
}

/// With the default batch, a few hundred samples would give too few steps to learn from.
void Run::fit_batch(int64_t samples) {
  const int64_t fitting = std::max<int64_t>(samples / 16, 8);
  if (fitting >= program_.options.batch) return;
  program_.options.batch = fitting;
  program_.say(fmt::format("there are only {} samples, so --batch is {}", samples, fitting));
}

void Run::begin(const Task& task, optim::Optimizer& optimizer, int64_t last_step) {
  const Options& options = program_.options;
  if (state_.step == 0) {
    state_.program = program_.name();
    state_.data = task.data;
    state_.random_now = rng_state(program_.device());
  } else {
    if (task.data.digest != state_.data.digest) {
      throw Error(
          fmt::format("the data in {:?} ({}) is not that of the run in {:?} ({}); name that with --data, and repeat "
                      "any flags that say how to read it",
                      options.data, task.data.digest, options.out, state_.data.digest));
    }
    if (state_.step > last_step) {
      throw Error(fmt::format("--epochs is {}, but the run in {:?} has done {:g} already", options.epochs, options.out,
                              state_.history.back().epoch));
    }
    program_.load_weights(task.model, state_);
    blaming_checkpoint(program_.in_out(kCheckpointFile), [&] { optimizer.load_state_dict(state_.optimizer); });
    state_.model = state_.optimizer = {};
    program_.say(state_.step == last_step ? "the run is finished; a larger --epochs would go on with it"
                                          : fmt::format("resuming after step {} of {}", state_.step, last_step));
  }
  state_.settings = program_.flags.settings();
  require_ranks_alike(task);
}

/// Each rank reads the files for itself, and on another machine a path may lead to other ones.
void Run::require_ranks_alike(const Task& task) {
  const std::string run = fmt::format("{} {} {}", state_.settings, task.data.digest, state_.step);
  const auto own = static_cast<int64_t>(std::hash<std::string>()(run));
  const Tensor of_first = from_vector(std::vector{own}, {});
  program_.world().broadcast(of_first);
  if (of_first.item<int64_t>() == own) return;
  throw Error("this rank has other flags, data or another checkpoint than rank 0, but all need the same");
}

/// A run that resumes inside an epoch draws its order again.
Tensor Run::order_of_epoch(const Task& task, bool is_new) {
  if (is_new) state_.random_at_epoch = state_.random_now;
  set_rng_state(program_.device(), state_.random_at_epoch);
  Tensor order = task.shuffle();
  if (is_new) state_.random_now = rng_state(program_.device());
  return order;
}

Metrics Run::evaluate(const Task& task) {
  task.model.train(false);
  const World& world = program_.world();
  const int64_t count = task.held_out_samples.numel();
  const Share share = world.share(count);
  const Tensor samples = task.held_out_samples.slice(0, share.begin, share.end);
  const int64_t batch = (program_.options.batch - 1) / world.size() + 1;
  Tensor sums = zeros(2, {DType::f64, world.device()});
  for (int64_t first = 0; first < share.size(); first += batch) {
    const auto [logits, labels] = task.score_held_out(samples.slice(0, first, first + batch));
    const auto rows = static_cast<double>(labels.size(0));
    const Tensor loss = cross_entropy(logits, labels).to(DType::f64);
    const Tensor accuracy = mean(eq(argmax(logits, -1), labels).to(DType::f64));
    sums = sums + cat({loss.reshape(1), accuracy.reshape(1)}, 0) * rows;
  }
  sums = sums.to(Device::cpu());
  world.all_reduce(sums);
  const auto means = (sums / static_cast<double>(count)).to_vector<double>();
  return {.test_loss = means[0], .test_accuracy = means[1]};
}

void Run::require_finite(const Task& task, const Metrics& metrics) const {
  const auto require = [&](const std::string& what, double value) {
    if (std::isfinite(value)) return;
    const std::string kept =
        state_.history.empty() ? "" : fmt::format(". The checkpoint of epoch {:g} stays", state_.history.back().epoch);
    throw Error(fmt::format("{} is {} in epoch {}; try a smaller --lr{}", what, std::abs(value),
                            std::ceil(metrics.epoch), kept));
  };
  require("the loss", metrics.loss);
  for (const auto& [name, weights] : task.model.state_dict()) require(name, sum(weights * 0).item<double>());
  require(fmt::format("the {} loss", task.held_out), metrics.test_loss);
}

void Run::save(const Task& task, const optim::Optimizer& optimizer) {
  if (!folder_) return;
  state_.model = task.model.state_dict();
  state_.optimizer = optimizer.state_dict();
  save_checkpoint(program_.in_out(kCheckpointFile), state_);
  folder_->remove_final_reports();
  // The reports grow with the run, and after very many short epochs they would take most of its time.
  if (state_.history.size() <= 1000 || state_.history.size() % 100 == 0) write_reports(task);
}

void Run::write_reports(const Task& task) const {
  if (!folder_) return;
  write_file(program_.in_out(kMetricsFile), metrics_csv(state_.history, task.held_out));
  write_file(program_.in_out(kCurvesFile), curves_svg(state_.history, task.held_out));
}

}  // namespace example
