// What the three trainers share around the loop: flags, devices, messages and errors.
#pragma once

#include <norma/autocast.hpp>

#include "examples/apps/trainer/checkpoint.hpp"
#include "examples/apps/trainer/ranks.hpp"

namespace example {

struct Options {
  std::string data;
  std::int64_t epochs, batch;
  double lr;
  std::int64_t save_every = 0;
  std::uint64_t seed = 0;
  std::string precision = "f32";
  std::string out = "out", predict;
  bool resume = false, overwrite = false;
};

/// The texts of --help that differ between the trainers.
struct About {
  std::string name, purpose, data, predict;
};

class Program {
 public:
  Program(About about, Options defaults);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  /// Reads the command line, and calls `body`. Prints any error, and returns the exit status.
  int run(int argc, char** argv, const std::function<void()>& body);
  /// Prints a line, on the first rank alone.
  void say(const std::string& line) const;
  void say_wrote(const char* file) const;

  const std::string& name() const { return about_.name; }
  const World& world() const { return world_.value(); }
  norma::Device device() const { return world().device(); }
  int rank() const { return world_ ? world_->rank() : static_cast<int>(launched_rank().value_or(0)); }
  std::filesystem::path in_out(const char* file) const { return std::filesystem::path(options.out) / file; }
  /// Reads the checkpoint in --out and takes its settings. Only those in `may_differ` can be given another value.
  Checkpoint open_checkpoint(const std::set<std::string>& may_differ);
  /// The same, for a model that is only applied.
  Checkpoint open_trained();
  /// Gives `model` the checkpoint's weights.
  void load_weights(norma::nn::Module& model, const Checkpoint& checkpoint) const;

  Options options;
  Flags flags;

 private:
  About about_;
  std::optional<World> world_;
  std::string device_flag_ = "auto";
};

/// While it lives, matrix products run as --precision says.
class Precision {
 public:
  explicit Precision(const Options& options);

 private:
  norma::Autocast autocast_;
};

/// Writes to the standard output, and throws if that fails, as on a full disk.
void print_now(std::string_view text);

}  // namespace example
