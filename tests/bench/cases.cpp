#include "tests/bench/cases.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <norma/format.hpp>
#include <sstream>

#include "core/base/fail.hpp"

namespace bench {
namespace {

using namespace checks;
using Fields = std::vector<std::string>;

Fields split(const std::string& text, char separator) {
  Fields fields;
  std::istringstream stream(text);
  for (std::string field; std::getline(stream, field, separator);) {
    field.erase(field.find_last_not_of(" \t\r\"") + 1);
    fields.push_back(field.erase(0, field.find_first_not_of(" \t\"")));
  }
  return fields;
}

int whole_number(const std::string& text, const char* what) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size())
    fail("got {} {:?}, but needs a whole number", what, text);
  return value;
}

template <class Value>
Value look_up(const std::map<std::string, Value>& known, const std::string& name, const char* what) {
  if (known.contains(name)) return known.at(name);
  std::string names;
  for (const auto& entry : known) names += " " + entry.first;
  fail("got {} {:?}, but needs one of:{}", what, name, names);
}

void set_option(NormCase& c, const std::string& name) {
  const bool rows = c.kind == Kind::layer || c.kind == Kind::rms;
  if (name == "f32_parameters") {
    c.parameter_dtype = DType::f32;
  } else if (name == "no_weight" && c.kind != Kind::weight) {
    c.weight = c.bias = false;
  } else if (name == "bf16_output" && rows) {
    c.out_dtype = DType::bf16;
  } else if (name == "memory_efficient" && rows) {
    c.memory_efficient = true;
  } else if (name == "zero_padding" && c.masked) {
    c.zero_padding = true;
  } else if (!name.empty()) {
    fail("got option {:?}, which this op does not have", name);
  }
}

NormCase parse(const Fields& fields, const std::string& options) {
  NormCase c =
      look_up<NormCase>({{"layer_norm", {Kind::layer}},
                         {"rms_norm", {Kind::rms}},
                         {"add_layer_norm", {.kind = Kind::layer, .residual = DType::f32}},
                         {"add_rms_norm", {.kind = Kind::rms, .residual = DType::f32}},
                         {"l2_norm", {Kind::l2, {}, -1}},
                         {"weight_norm", {Kind::weight, {}, 0}},
                         {"group_norm", {Kind::group}},
                         {"group_norm_silu_channels_last", {.kind = Kind::group, .channels_last = true, .silu = true}},
                         {"masked_group_norm", {.kind = Kind::group, .masked = true}}},
                        fields[0], "op");
  c.dtype = look_up<DType>({{"f64", DType::f64}, {"f32", DType::f32}, {"f16", DType::f16}, {"bf16", DType::bf16}},
                           fields[3], "dtype");
  if (c.residual) c.residual = c.dtype;
  if (!fields[2].empty() || c.kind == Kind::group) c.arg = whole_number(fields[2], "arg");
  Fields sizes = split(fields[1], 'x');
  // The file gives [N, C, ...] for either layout, as PyTorch does.
  if (c.channels_last && sizes.size() > 2) std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  for (const std::string& size : sizes) c.shape.push_back(whole_number(size, "size"));
  if (c.shape.rank() < 2 || c.shape.numel() == 0) fail("got shape {}, but needs two or more sizes above 0", c.shape);
  if ((c.kind == Kind::layer || c.kind == Kind::rms) && (c.arg < 1 || c.arg > c.shape.rank())) {
    fail("got arg {}, but needs a count of axes of {}", c.arg, c.shape);
  }
  for (const std::string& option : split(options, ' ')) set_option(c, option);
  return c;
}

}  // namespace

std::vector<Case> read_cases(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line)) fail("{:?} is missing or empty", path.string());
  const Fields header = split(line.starts_with("\xef\xbb\xbf") ? line.substr(3) : line, ',');
  if (header.size() < 4 || Fields(header.begin(), header.begin() + 4) != Fields{"op", "shape", "arg", "dtype"}) {
    fail("{:?} needs a first line that begins op,shape,arg,dtype", path.string());
  }
  const bool has_options = header.size() > 4 && header[4] == "options";
  std::vector<Case> cases;
  for (int number = 2; std::getline(file, line); ++number) {
    if (line.find_first_not_of(" ,\t\r") == std::string::npos) continue;
    Fields fields = split(line, ',');
    fields.resize(5);
    const std::string options = has_options ? fields[4] : "";
    try {
      cases.push_back(
          {fmt::format("{}", fmt::join(fields.begin(), fields.begin() + 4, ",")), options, parse(fields, options)});
    } catch (const Error& error) {
      fail("{:?}, line {}: {}", path.string(), number, error.what());
    }
  }
  return cases;
}

}  // namespace bench
