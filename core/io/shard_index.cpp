#include "core/io/shard_index.hpp"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "core/base/fail.hpp"
#include "core/io/file.hpp"
#include "core/io/json.hpp"

namespace norma::io {
namespace {

/// By its text alone: a download cache makes each shard a link to a file elsewhere.
bool stays_in_folder(const std::filesystem::path& path) {
  return !path.empty() && path.is_relative() && path.native().find('\0') == std::string::npos &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

ShardIndex parse_shard_index(std::string text) {
  const Json index = parse_json("the index", std::move(text)), none = Json::object();
  const Json& homes = index.contains("weight_map") ? index["weight_map"] : none;
  if (!homes.is_object()) fail("the index has {} for \"weight_map\", but needs an object", kind_of(homes));
  if (homes.empty()) fail("it is JSON with no tensor in a \"weight_map\", but needs to be an index of shards");
  ShardIndex shards;
  for (const auto& [name, home] : homes.items()) {
    if (!home.is_string())
      fail("the index has {} for tensor {}, but needs the name of a shard", kind_of(home), quote(name));
    const std::filesystem::path shard = home.get<std::string>();
    if (!stays_in_folder(shard)) {
      fail("tensor {} has the shard {}, but needs one inside the index's folder", quote(name), quote(shard.native()));
    }
    shards[shard.lexically_normal()].push_back(name);
  }
  return shards;
}

}  // namespace norma::io
