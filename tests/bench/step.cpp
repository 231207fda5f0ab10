#include "tests/bench/step.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <norma/format.hpp>
#include <norma/norma.hpp>

#include "examples/apps/models/cnn.hpp"
#include "examples/apps/models/gpt.hpp"
#include "examples/apps/models/mlp.hpp"

namespace bench {
namespace {

using namespace norma;

struct Subject {
  nn::Sequential model;
  Tensor x, labels;
};

Subject subject_named(std::string_view name) {
  const auto integers = [](const Shape& shape, double count) { return (rand(shape) * count).to(DType::i64); };
  if (name == "mlp") return {example::make_mlp({784, 10}), randn({256, 784}), integers(256, 10)};
  if (name == "cnn") return {example::make_cnn({1, 28, 28, 10}), randn({128, 1, 28, 28}), integers(128, 10)};
  return {nn::Sequential(example::Gpt({})), integers({32, 128}, 256), integers({32, 128}, 256)};
}

class Trainer {
 public:
  Trainer(Subject subject, Device device, DType products)
      : model_(std::move(subject.model)),
        x_(subject.x.to(device)),
        labels_(subject.labels.to(device)),
        products_(products) {
    model_.to(device);
  }

  void step() {
    optimizer_.zero_grad();
    Tape tape;
    const Autocast autocast(products_);
    tape.backward(cross_entropy(model_(x_), labels_));
    optimizer_.step();
  }

 private:
  nn::Sequential model_;
  optim::AdamW optimizer_{model_};
  Tensor x_, labels_;
  DType products_;
};

/// The median of five laps of `count` steps. Throws if they ask the system for tensor memory.
double step_microseconds(Device device, const std::function<void()>& step, int count) {
  for (int i = 0; i < std::min(count, 20); ++i) step();
  const std::int64_t reserved = memory_stats(device).reserved;
  std::array<double, 5> laps = {};
  for (double& lap : laps) {
    synchronize(device);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < count; ++i) step();
    synchronize(device);
    lap = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / count;
  }
  if (const std::int64_t now = memory_stats(device).reserved; now != reserved) {
    throw Error(fmt::format("step: {} bytes are reserved, but need to stay at the warm-up's {}", now, reserved));
  }
  std::sort(laps.begin(), laps.end());
  return laps[2];
}

void report_peak(std::string_view precision, Device device) {
  fmt::print(stderr, "{} eager: peak memory {:.1f} MB\n", precision, double(memory_stats(device).peak) / 1e6);
}

}  // namespace

void time_step(std::string_view model, Device device) {
  const int repeats = model == "mlp" ? 10 : 1;
  if (!device.is_cuda()) {
    Trainer trainer(subject_named(model), device, DType::f32);
    const double eager = step_microseconds(
        device, [&] { trainer.step(); }, 5 * repeats);
    fmt::print("cpu eager f32 {:.0f} us\n", eager);
    return report_peak("f32", device);
  }
  for (const std::string_view precision : {"f32", "tf32", "bf16"}) {
    gpu::allow_tf32(precision == "tf32");
    reset_peak_memory(device);
    Trainer trainer(subject_named(model), device, precision == "bf16" ? DType::bf16 : DType::f32);
    const auto step = [&] { trainer.step(); };
    const double eager = step_microseconds(device, step, 20 * repeats);
    report_peak(precision, device);
    Graph graph(step);
    const double replayed = step_microseconds(device, std::ref(graph), 50 * repeats);
    fmt::print("{} eager: {:.0f} us, as a CUDA graph {:.0f} us\n", precision, eager, replayed);
  }
}

}  // namespace bench
