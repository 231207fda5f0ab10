#include "examples/apps/trainer/program.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

#include "examples/apps/trainer/escape.hpp"
#include "examples/apps/trainer/folder.hpp"

namespace example {

using namespace norma;

namespace {

std::string explained(const std::exception& error) {
  const bool unnamed = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  if (!unnamed && dynamic_cast<const OutOfMemory*>(&error) == nullptr) return error.what();
  return fmt::format("{}. Free some memory, or use less data, a smaller model or a lower --batch",
                     unnamed ? "out of memory" : error.what());
}

}  // namespace

Program::Program(About about, Options defaults) : options(std::move(defaults)), about_(std::move(about)) {
  flags.option("data", any_text(options.data, "PATH"), about_.data);
  flags.option("out", any_text(options.out, "FOLDER"), "The folder for the checkpoint and the reports");
  flags.toggle("resume", options.resume, "Go on from the checkpoint in --out, with its settings");
  flags.toggle("overwrite", options.overwrite, "Let a new run replace the one in --out");
  flags.option("predict", any_text(options.predict, "PATH"), about_.predict);
  flags.option("device", any_text(device_flag_, "NAME"), "auto, cpu, cuda or cuda:<index>");

  flags.setting("epochs", whole(options.epochs, 1, 1000000), "Passes over the training data");
  flags.setting("batch", whole(options.batch, 1, 1 << 30), "Samples in each step, over all ranks");
  const auto is_positive = [](double rate) { return rate > 0; };
  flags.setting("lr", number(options.lr, is_positive, "above 0"),
                "The first learning rate; it falls to 0 along a cosine");
  flags.setting("seed", whole(options.seed, 0, UINT64_MAX), "Sets the first weights and every random choice");
  flags.setting("precision", choice(options.precision, {"f32", "tf32", "bf16"}),
                "Of the matrix products; the weights stay f32, and tf32 is f32 on the CPU");
  flags.setting("save-every", whole(options.save_every, 0, 1 << 30),
                "Steps between checkpoints inside an epoch; 0 saves at its end alone");
}

int Program::run(int argc, char** argv, const std::function<void()>& body) {
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file sizes then fails a write, as a full disk does
  try {
    if (const auto help = flags.parse(name(), about_.purpose, argc, argv)) {
      say(*help);
      return 0;
    }
    if (flags.given("predict") && options.resume) throw Error("got --predict and --resume, but needs one of them");
    world_.emplace(Device::parse(device_flag_));
    body();
    return 0;
  } catch (const std::exception& error) {
    // Most errors strike all ranks alike. The first then ends the job before the others repeat its message.
    if (rank() != 0) std::this_thread::sleep_for(std::chrono::seconds(3));
    const std::string who = rank() == 0 ? name() : fmt::format("{}, rank {}", name(), rank());
    std::fprintf(stderr, "%s: %s\n", who.c_str(), printable_lines(explained(error)).c_str());
    return 1;
  }
}

void Program::say(const std::string& line) const {
  if (rank() == 0) print_now(line + '\n');
}

void Program::say_wrote(const char* file) const { say(fmt::format("wrote {:?}", in_out(file).string())); }

Checkpoint Program::open_checkpoint(const std::set<std::string>& may_differ) {
  const std::filesystem::path path = in_out(kCheckpointFile);
  Checkpoint checkpoint = load_checkpoint(path, name());
  blaming_checkpoint(path, [&] { flags.adopt(checkpoint.settings); });
  std::vector<std::string> conflicts;
  for (const auto& [flag, text] : flags.settings()) {
    const std::string& stored = checkpoint.settings.at(flag);
    if (!flags.given(flag) || text == stored || may_differ.contains(flag)) continue;
    conflicts.push_back(fmt::format("--{} is {:?}, but was {:?}", flag, text, stored));
  }
  if (conflicts.empty()) return checkpoint;
  throw Error(fmt::format("the flags differ from those of the run in {:?}: {}. Leave them out, or start a new run",
                          options.out, fmt::join(conflicts, "; ")));
}

Checkpoint Program::open_trained() {
  if (!exists(in_out(kCheckpointFile))) {
    throw Error(fmt::format("{:?} is missing; train a model on --data first, or name its folder with --out",
                            in_out(kCheckpointFile).string()));
  }
  return open_checkpoint({"batch", "precision", "seed"});
}

void Program::load_weights(nn::Module& model, const Checkpoint& checkpoint) const {
  blaming_checkpoint(in_out(kCheckpointFile), [&] { model.load_state_dict(checkpoint.model); });
}

Precision::Precision(const Options& options) : autocast_(options.precision == "bf16" ? DType::bf16 : DType::f32) {
  gpu::allow_tf32(options.precision == "tf32");
}

void print_now(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  throw Error(fmt::format("the standard output cannot be written: {}", std::strerror(errno)));
}

}  // namespace example
