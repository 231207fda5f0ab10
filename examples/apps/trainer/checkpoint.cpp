#include "examples/apps/trainer/checkpoint.hpp"

#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <norma/create.hpp>
#include <norma/files.hpp>
#include <norma/format.hpp>

namespace example {
namespace {

using namespace norma;
using nlohmann::json;

constexpr std::uint64_t kVersion = 1;
constexpr std::int64_t kMetrics = 5;

template <class Map>
const auto& entry(const Map& map, const std::string& key) {
  const auto found = map.find(key);
  if (found == map.end()) throw Error(fmt::format("{:?} is missing", key));
  return found->second;
}

Tensor tensor_like(const StateDict& tensors, const std::string& key, DType dtype, const Shape& shape) {
  const Tensor& found = entry(tensors, key);
  if (found.dtype() == dtype && found.shape() == shape) return found;
  throw Error(fmt::format("{:?} is {} {}, but needs to be {} {}", key, found.dtype(), found.shape(), dtype, shape));
}

template <class Result>
Result from_json(const Metadata& metadata, const std::string& key, const char* needs) try {
  return json::parse(entry(metadata, key)).get<Result>();
} catch (const json::exception&) {
  throw Error(fmt::format("{:?} needs to be a JSON {} of strings", key, needs));
}

std::string to_json(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

StateDict under(const std::string& prefix, const StateDict& tensors) {
  StateDict found;
  for (const auto& [key, tensor] : tensors) {
    if (key.starts_with(prefix)) found[key.substr(prefix.size())] = tensor;
  }
  return found;
}

Tensor table_of(const std::vector<Metrics>& history) {
  std::vector<double> cells;
  for (const Metrics& row : history) {
    cells.insert(cells.end(), {row.epoch, row.step, row.loss, row.test_loss, row.test_accuracy});
  }
  return from_vector(cells, {history.size(), kMetrics});
}

std::vector<Metrics> history_in(const StateDict& tensors) {
  const Shape shape = {entry(tensors, "metrics").numel() / kMetrics, kMetrics};
  const auto cells = tensor_like(tensors, "metrics", DType::f64, shape).to_vector<double>();
  if (cells.empty() || !std::ranges::all_of(cells, [](double cell) { return std::isfinite(cell) && cell >= 0; })) {
    throw Error("\"metrics\" needs at least one row, of finite numbers from 0 up");
  }
  std::vector<Metrics> history;
  for (auto row = cells.begin(); row != cells.end(); row += kMetrics) {
    history.push_back({row[0], row[1], row[2], row[3], row[4]});
  }
  return history;
}

}  // namespace

std::string digest_of(const std::vector<Tensor>& tensors) {
  std::string digest;
  uLong crc = 0;
  for (const Tensor& tensor : tensors) {
    const Tensor packed = tensor.contiguous();
    crc = crc32_z(crc, static_cast<const Bytef*>(packed.data_ptr()), packed.numel() * size_of(packed.dtype()));
    digest += fmt::format("{} ", fmt::join(tensor.shape(), "x"));
  }
  return digest + fmt::format("crc32:{:08x}", crc);
}

void save_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  StateDict tensors = {{"random.now", checkpoint.random_now},
                       {"random.epoch", checkpoint.random_at_epoch},
                       {"step", from_vector(std::vector{checkpoint.step}, {})},
                       {"metrics", table_of(checkpoint.history)}};
  for (const auto& [key, tensor] : checkpoint.model) tensors["model." + key] = tensor;
  for (const auto& [key, tensor] : checkpoint.optimizer) tensors["optimizer." + key] = tensor;
  save_safetensors(path, tensors,
                   {{"checkpoint_version", std::to_string(kVersion)},
                    {"program", checkpoint.program},
                    {"settings", to_json(checkpoint.settings)},
                    {"data", checkpoint.data.digest},
                    {"recipe", checkpoint.data.recipe},
                    {"classes", to_json(checkpoint.data.class_names)}});
}

Checkpoint load_checkpoint(const std::filesystem::path& path, const std::string& program) {
  const Metadata metadata = load_metadata(path);
  if (!metadata.contains("checkpoint_version")) {
    throw Error(fmt::format("{:?} has no checkpoint_version, so no trainer of Norma wrote it", path.string()));
  }
  std::uint64_t version = 0;
  blaming_checkpoint(path, [&] { version = read_whole(metadata.at("checkpoint_version"), 1, UINT32_MAX); });
  if (version > kVersion) {
    throw Error(fmt::format("{:?} is a checkpoint of version {}, but this {} reads up to version {}; use a later Norma",
                            path.string(), version, program, kVersion));
  }
  Checkpoint checkpoint;
  blaming_checkpoint(path, [&] { checkpoint.program = entry(metadata, "program"); });
  if (checkpoint.program != program) {
    throw Error(fmt::format("{:?} is a checkpoint of {:?}, but needs to be one of {}", path.string(),
                            checkpoint.program, program));
  }
  const StateDict tensors = load_safetensors(path);
  blaming_checkpoint(path, [&] {
    checkpoint.settings = from_json<Settings>(metadata, "settings", "object");
    checkpoint.data = {entry(metadata, "data"), entry(metadata, "recipe"),
                       from_json<std::vector<std::string>>(metadata, "classes", "array")};
    checkpoint.model = under("model.", tensors);
    checkpoint.optimizer = under("optimizer.", tensors);
    checkpoint.random_now = tensor_like(tensors, "random.now", DType::i64, 2);
    checkpoint.random_at_epoch = tensor_like(tensors, "random.epoch", DType::i64, 2);
    checkpoint.step = tensor_like(tensors, "step", DType::i64, {}).item<std::int64_t>();
    checkpoint.history = history_in(tensors);
    if (checkpoint.step < 1 || static_cast<double>(checkpoint.step) != checkpoint.history.back().step) {
      throw Error(fmt::format("\"step\" is {}, but needs to be that of the last metrics", checkpoint.step));
    }
  });
  return checkpoint;
}

void blaming_checkpoint(const std::filesystem::path& path, const std::function<void()>& use) {
  try {
    use();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    throw Error(fmt::format("{:?} is damaged: {}", path.string(), error.what()));
  }
}

}  // namespace example
