#include "examples/apps/trainer/flags.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <norma/error.hpp>

#include "examples/apps/data/csv_rows.hpp"

namespace example {
namespace {

using norma::Error;

template <class Number>
bool read_all(const std::string& text, Number& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

// CLI11 on its own reads "010" as eight, and lets "-1" or too many digits wrap around.
std::uint64_t read_whole(const std::string& text, std::uint64_t least, std::uint64_t most) {
  std::uint64_t value = 0;
  if (read_all(text, value) && value >= least && value <= most) return value;
  throw Error(fmt::format("got {:?}, but needs a whole number from {} to {}", text, least, most));
}

Value widths(std::vector<std::int64_t>& values) {
  const auto read = [&values](const std::string& text) {
    constexpr std::size_t kMostLayers = 1000;
    const std::vector<std::string> parts = CLI::detail::split(text, ',');
    if (parts.size() > kMostLayers) {
      throw Error(fmt::format("got {} layers, but needs at most {}", parts.size(), kMostLayers));
    }
    values.clear();
    for (const std::string& part : parts) values.push_back(static_cast<std::int64_t>(read_whole(part, 1, 1 << 16)));
  };
  return {"N,N,...", read, [&values] { return fmt::format("{}", fmt::join(values, ",")); }, true};
}

Value number(double& value, bool (*valid)(double), const char* needs) {
  const auto read = [=, &value](const std::string& text) {
    if (read_all(text, value) && std::isfinite(value) && valid(value)) return;
    throw Error(fmt::format("got {:?}, but needs a number {}", text, needs));
  };
  return {"X", read, [&value] { return fmt::format("{}", value); }};
}

Value choice(std::string& value, const std::vector<std::string>& choices) {
  const auto read = [choices, &value](const std::string& text) {
    if (std::find(choices.begin(), choices.end(), text) == choices.end()) {
      throw Error(fmt::format("got {:?}, but needs one of {}", text, fmt::join(choices, ", ")));
    }
    value = text;
  };
  return {fmt::format("{{{}}}", fmt::join(choices, ",")), read, [&value] { return value; }};
}

Value words(std::vector<std::string>& values, const char* kind) {
  const auto read = [&values](const std::string& text) {
    CsvRow row;
    CsvRows(text, ',').next(row);
    if (!row.fault.empty()) throw Error(row.fault);
    values = std::move(row.cells);
  };
  return {kind, read, [&values] { return fmt::format("{}", fmt::join(values, ",")); }, true};
}

Value any_text(std::string& value, const char* kind) {
  return {kind, [&value](const std::string& text) { value = text; }, [&value] { return value; }};
}

void Flags::setting(std::string name, Value value, std::string help) {
  flags_.push_back({std::move(name), std::move(help), std::move(value), true});
}

void Flags::option(std::string name, Value value, std::string help) {
  flags_.push_back({std::move(name), std::move(help), std::move(value), false});
}

void Flags::toggle(std::string name, bool& value, std::string help) {
  option(std::move(name), {"", [&value](const std::string& /*text*/) { value = true; }}, std::move(help));
}

void Flags::read(const Flag& flag, const std::string& text) try { flag.value.read(text); } catch (const Error& error) {
  throw Error(fmt::format("--{}: {}", flag.name, error.what()));
}

std::optional<std::string> Flags::parse(const std::string& program, const std::string& purpose, int argc, char** argv) {
  CLI::App app(purpose, program);
  for (const Flag& flag : flags_) {
    const auto take = [this, &flag](const CLI::results_t& words) {
      read(flag, flag.value.is_list ? CLI::detail::join(words, ",") : words.back());
      given_.insert(flag.name);
      return true;
    };
    CLI::Option* option = app.add_option("--" + flag.name, take, flag.help)->take_all();
    option->group(flag.help.empty() ? "" : flag.stored ? "Settings, which the checkpoint stores" : "Options");
    if (flag.value.kind.empty()) {
      option->expected(0)->disable_flag_override();
    } else {
      option->type_name(flag.value.kind)->default_str(flag.value.text())->allow_extra_args(flag.value.is_list);
    }
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return app.help();
  } catch (const CLI::ParseError& error) {
    throw Error(fmt::format("{}; --help lists the flags", error.what()));
  }
  return {};
}

Settings Flags::settings() const {
  Settings settings;
  for (const Flag& flag : flags_) {
    if (flag.stored) settings[flag.name] = flag.value.text();
  }
  return settings;
}

void Flags::adopt(const Settings& stored) {
  Settings unused = stored;
  for (const Flag& flag : flags_) {
    if (!flag.stored) continue;
    const auto found = unused.extract(flag.name);
    if (found.empty()) throw Error(fmt::format("--{} is missing", flag.name));
    const std::string own = flag.value.text();
    read(flag, found.mapped());
    if (given(flag.name)) read(flag, own);
  }
  if (!unused.empty()) throw Error(fmt::format("{:?} is no setting of this program", unused.begin()->first));
}

}  // namespace example
