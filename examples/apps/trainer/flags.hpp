// A command line whose settings can be stored and taken up again. Only flags.cpp sees CLI11, which is slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace example {

/// Ties a variable to its text. `read` throws an Error that says what it got and what it needs.
struct Value {
  std::string kind;  // as --help shows it
  std::function<void(const std::string&)> read;
  std::function<std::string()> text;
  bool is_list = false;
};

std::uint64_t read_whole(const std::string& text, std::uint64_t least, std::uint64_t most);

template <class Integer>
Value whole(Integer& value, std::uint64_t least, std::uint64_t most) {
  return {"N", [=, &value](const std::string& text) { value = static_cast<Integer>(read_whole(text, least, most)); },
          [&value] { return std::to_string(value); }};
}
/// The sizes of some layers.
Value widths(std::vector<std::int64_t>& values);
/// A finite number that is `valid`, which `needs` puts in words.
Value number(double& value, bool (*valid)(double), const char* needs);
Value choice(std::string& value, const std::vector<std::string>& choices);
/// Parted by commas, and quoted as in CSV.
Value words(std::vector<std::string>& values, const char* kind);
Value any_text(std::string& value, const char* kind);

/// By the flags' names, without the dashes.
using Settings = std::map<std::string, std::string>;

class Flags {
 public:
  /// A setting decides what a run computes, so checkpoints store it. An option does not. With no help, it is hidden.
  void setting(std::string name, Value value, std::string help);
  void option(std::string name, Value value, std::string help);
  void toggle(std::string name, bool& value, std::string help);

  /// Throws for a bad command line. After --help, returns the text to print.
  std::optional<std::string> parse(const std::string& program, const std::string& purpose, int argc, char** argv);
  bool given(const std::string& name) const { return given_.contains(name); }

  Settings settings() const;
  /// Takes each stored setting that the command line did not give. Throws if one is missing, unknown or invalid.
  void adopt(const Settings& stored);

 private:
  struct Flag {
    std::string name, help;
    Value value;  // of no kind for a toggle
    bool stored;
  };
  static void read(const Flag& flag, const std::string& text);

  std::vector<Flag> flags_;
  std::set<std::string> given_;
};

}  // namespace example
