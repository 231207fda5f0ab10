#include "tests/fuzz/targets.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <norma/files.hpp>
#include <set>

#include "examples/apps/data/readers.hpp"

namespace fuzz {
namespace {

void require(bool holds, const std::string& finding) {
  if (!holds) throw std::logic_error(finding);
}

void require_printable(std::string_view text) {
  const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7f; };
  require(example::utf8_length(text) == text.size() && std::ranges::none_of(text, is_control),
          "a message is not safe to print: " + example::printable(text));
}

/// Calls `read` with the name of a file in memory.
template <class Read>
bool accepts(std::string_view bytes, const Read& read) {
  static const int file = memfd_create("fuzz", 0);
  require(ftruncate(file, 0) == 0 && pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "cannot write the input");
  try {
    read("/proc/self/fd/" + std::to_string(file));
    return true;
  } catch (const norma::Error& error) {
    require_printable(error.what());
    return false;
  }
}

std::set<std::vector<float>> rows_of(const norma::Tensor& x) {
  const std::vector<float> values = x.to_vector<float>();
  require(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }), "a feature is not finite");
  std::set<std::vector<float>> rows;
  for (auto row = values.begin(); row != values.end(); row += x.size(1)) rows.emplace(row, row + x.size(1));
  return rows;
}

}  // namespace

bool csv(std::string_view bytes) {
  example::Dataset data;
  if (!accepts(bytes, [&](const std::string& path) { data = example::read_dataset({path, "label"}); })) return false;
  for (const std::string& note : data.notes) require_printable(note);
  for (const std::string& name : data.class_names) require(example::utf8_length(name) == name.size(), "not UTF-8");
  for (const int label : data.train.labels.to_vector<int>()) {
    require(label >= 0 && label < std::ssize(data.class_names), "a label has no class");
  }
  const auto train = rows_of(data.train.x);
  // Prediction may refuse the same file, since it also reads the rows that have no label.
  accepts(bytes, [&](const std::string& path) {
    const example::Inputs inputs = example::read_inputs(path, data.recipe);
    const auto predicted = rows_of(inputs.samples.x);
    const bool same_rows = inputs.samples.size() == data.train.size() + data.test.size();
    require(!same_rows || std::ranges::includes(predicted, train), "prediction encodes a row of training differently");
  });
  return true;
}

bool idx(std::string_view bytes) {
  const auto accepts_rank = [&](int rank) {
    return accepts(bytes, [&](const std::string& path) {
      const std::vector<std::uint8_t> values = example::read_idx(path, rank).to_vector<std::uint8_t>();
      const std::string_view text(reinterpret_cast<const char*>(values.data()), values.size());
      require(bytes[0] != 0 || bytes.substr(4 + 4 * rank) == text, "the values are not those of the file");
    });
  };
  return accepts_rank(1) || accepts_rank(3);
}

bool safetensors(std::string_view bytes) {
  return accepts(bytes, [&](const std::string& path) {
    (void)norma::load_metadata(path);
    for (const auto& [name, tensor] : norma::load_safetensors(path)) {
      require(tensor.numel() <= std::ssize(bytes), "a tensor is larger than its file");
      (void)tensor.to_vector<double>();
    }
  });
}

}  // namespace fuzz
