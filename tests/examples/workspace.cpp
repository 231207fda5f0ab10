#include "tests/examples/workspace.hpp"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zlib.h>

#include <csignal>
#include <thread>

namespace trainers {
namespace {

void write_zipped(const fs::path& path, const std::string& bytes) {
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
}

}  // namespace

std::string idx(const Tensor& data) {
  std::string bytes = {0, 0, 8, static_cast<char>(data.rank())};
  for (const int64_t size : data.shape()) {
    for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(size >> shift);
  }
  for (const std::uint8_t value : data.to_vector<std::uint8_t>()) bytes += static_cast<char>(value);
  return bytes;
}

double weights_apart(const fs::path& a, const fs::path& b) {
  const StateDict others = load_safetensors(b);
  Values distances;
  for (const auto& [key, tensor] : load_safetensors(a)) {
    if (key.starts_with("model.")) distances.push_back(distance(tensor, others.at(key)));
  }
  return distances.empty() ? kInf : std::ranges::max(distances);
}

Process::Process(const std::string& command, int output) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (output >= 0) posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  // A shell has its background jobs ignore Ctrl-C, and the tests may be one.
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &interrupt);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
  const std::array<const char*, 4> words = {"sh", "-c", command.c_str(), nullptr};
  const int error =
      posix_spawn(&id_, "/bin/sh", &actions, &attributes, const_cast<char* const*>(words.data()), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  REQUIRE(error == 0);
}

Process::~Process() {
  if (id_ != 0) stop(SIGTERM);
}

int Process::wait() {
  int status = 0;
  waitpid(std::exchange(id_, 0), &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

int Process::stop(int signal) {
  kill(id_, signal);
  return wait();
}

bool appears(const fs::path& path) {
  for (int wait = 0; wait < 60000 && !exists(path); ++wait) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return exists(path);
}

Workspace::Workspace() {
  create_directory(path / "images");
  manual_seed(1);
  for (const std::string part : {"train", "t10k"}) {
    const Tensor labels = (rand(300) * 3).to(DType::u8);
    const Tensor bright = eq(labels.reshape({-1, 1, 1}), arange(4).reshape({4, 1}));
    const auto add = [&](const std::string& name, const Tensor& data) {
      const fs::path file = path / "images" / (part + name);
      part == "train" ? write_zipped(file.string() + ".gz", idx(data)) : write(file, idx(data));
    };
    add("-images-idx3-ubyte", rand({300, 4, 5}) * 100 + bright * 150);
    add("-labels-idx1-ubyte", labels);
  }
  std::string text;
  for (int line = 0; line < 40; ++line) text += "one two three four five\n";
  write(path / "text.txt", text);
}

std::string Workspace::inside(const std::string& command) const {
  const fs::path programs = fs::read_symlink("/proc/self/exe").parent_path();
  return fmt::format("cd '{}' && PATH='{}':$PATH && exec {}", path.string(), programs.string(), command);
}

Outcome Workspace::run(const std::string& command) const {
  const int status = Process(inside(command + " < /dev/null > output 2> errors")).wait();
  return {contents(path / "output"), contents(path / "errors"), status};
}

Outcome Workspace::run_to_first_checkpoint(const std::string& command, const std::string& out) const {
  create_directory(path / out);
  fs::create_symlink("no/such/folder", path / out / "metrics.csv");
  Outcome outcome = run(command + " --out " + out);
  remove(path / out / "metrics.csv");
  return outcome;
}

}  // namespace trainers
