// Checks and times the cases of a CSV file, beside `stream`; or a training step, or the other operations.
// docs/benchmarks.md has the methods.
#include <CLI/CLI.hpp>
#include <iostream>
#include <norma/format.hpp>

#include "core/base/fail.hpp"
#include "tests/bench/cases.hpp"
#include "tests/bench/explain.hpp"
#include "tests/bench/ops.hpp"
#include "tests/bench/passes.hpp"
#include "tests/bench/real_size.hpp"
#include "tests/bench/scaling.hpp"
#include "tests/bench/step.hpp"
#include "tests/plan/devices.hpp"

using namespace bench;
using namespace norma;

namespace {

std::unique_ptr<Clock> clock_for([[maybe_unused]] Device device) {
#ifdef NORMA_HAS_CUDA
  if (device.is_cuda()) return gpu_clock(device.index());
#endif
  return cpu_clock();
}

bool report(const Case& c, Passes& passes) {
  if (const checks::Verdict verdict = passes.verify(); !verdict) {
    fmt::print("{},norma,,,wrong result at {:.3g} of the tolerance\n", c.key, verdict.worst());
    return false;
  }
  fmt::print("{},stream,{:.2f},{:.2f},{}\n", c.key, passes.stream_forward(), passes.stream_backward(), c.options);
  fmt::print("{},norma,{:.2f},{:.2f},{}\n", c.key, passes.forward(), passes.backward(), c.options);
  return true;
}

}  // namespace

int main(int argc, char** argv) try {
  std::filesystem::path file, losses;
  std::string device_text = "auto";
  std::string model = "mlp", card = "h100";
  bool tuning = false, explaining = false;
  StepChoices choices;
  CLI::App app("Checks and times Norma's norms, forward and backward, in microseconds.", "norma-bench");
  app.add_option("cases", file, "A CSV file with the columns op,shape,arg,dtype");
  app.add_option("--device", device_text, "auto, cpu, cuda or cuda:<index>");
  CLI::Option* explain_flag = app.add_flag("--explain", explaining,
                                           "Print each case's launch plans for a card, and time nothing; needs no GPU");
  std::map<std::string, gpu::DeviceProperties> cards;
  for (const gpu::Card& known : gpu::kCards) cards.emplace(known.name, known.properties);
  app.add_option("--card", card, "The GPU for --explain")
      ->check(CLI::IsMember(cards))
      ->needs(explain_flag)
      ->capture_default_str();
  app.add_flag("--tune", tuning, "On a GPU, time a grid of launches for each case; the first row is the plan's own")
      ->excludes(explain_flag);
  CLI::App* step = app.add_subcommand("step", "Time a training step of a model")->fallthrough();
  step->add_option("--model", model)
      ->check(CLI::IsMember({"mlp", "cnn", "gpt", "gpt2", "vit", "dit", "resnet50", "unet", "wide-mlp"}))
      ->capture_default_str();
  step->add_flag("--fused", choices.fused, "Use the fused calls and layouts in a model of real size");
  step->add_flag("--chunked", choices.chunked, "Use linear_cross_entropy in gpt2, and with --fused gelu_mlp");
  step->add_option("--batch", choices.batch, "Another batch size for a model of real size")->check(CLI::PositiveNumber);
  step->add_option("--follow", losses, "Repeat the steps of GPT-2 that real_size.py has saved in this file");
  CLI::App* ops = app.add_subcommand("ops", "Time the operations that memory limits")->fallthrough();
  std::vector<std::string> groups;
  ops->add_option("--only", groups)
      ->check(CLI::IsMember({"basic", "softmax", "dropout", "layout", "embedding", "forms"}));
  const CLI::App* scaling = app.add_subcommand("scaling", "Check that the time of a tape grows as its length does");
  app.require_subcommand(0, 1);
  CLI11_PARSE(app, argc, argv);

  if (*scaling) return time_scaling() ? 0 : 1;
  if (explaining) {
    if (file.empty() || *step || *ops) fail("--explain: needs a file of cases, and no command");
    for (const Case& c : read_cases(file)) explain(std::cout, c, cards.at(card));
    return 0;
  }

  const Device device = Device::parse(device_text);
  fmt::print(stderr, "device: {} ({})\n", device, device_name(device));
  if (!losses.empty()) {
    follow_losses(losses, choices.fused, device);
  } else if (*step) {
    const bool is_example = model == "mlp" || model == "cnn" || model == "gpt";
    is_example ? time_step(model, device) : time_real_size_step(model, choices, device);
  }
  if (*ops) time_ops(device, *clock_for(device), groups);
  if (*step || *ops) return 0;

  if (file.empty()) fail("got nothing to time, but needs a file of cases, `step` or `ops`");
  const std::vector<Case> cases = read_cases(file);
  if (tuning && !device.is_cuda()) fail("--tune: got the CPU, but needs a GPU");
  const std::unique_ptr<Clock> clock = clock_for(device);
  fmt::print("op,shape,arg,dtype,{}\n",
             tuning
                 ? "pass,of_stream,packs,threads,crew,stages,steps,tile_bytes,two_pass,slice_bytes,lag,pace,lookahead"
                 : "peer,fwd_us,bwd_us,note");
  bool all_right = true;
  for (const Case& c : cases) {
    Passes passes(c.norm, device, *clock, tuning ? 3 : 9);
#ifdef NORMA_HAS_CUDA
    if (tuning) tune(c.key, c.norm, passes);
#endif
    all_right = (tuning || report(c, passes)) && all_right;
    std::fflush(stdout);
    if (memory_stats(device).reserved > int64_t{6} << 30) empty_cache(device);
  }
  return all_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "norma-bench: %s\n", error.what());
  return 1;
}
