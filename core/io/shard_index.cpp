#include "core/io/shard_index.hpp"

#include <algorithm>
#include <filesystem>
#include <unordered_set>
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

/// Takes the pairs of the top object's "weight_map", and passes over everything else.
class IndexReader : public JsonReader {
 public:
  IndexReader() : JsonReader("the index") {}

  ShardIndex shards;

  bool key(std::string& key) override {
    key_ = std::move(key);
    if (depth_ != 1) return true;
    in_map_ = key_ == "weight_map";
    if (in_map_ && std::exchange(seen_map_, true)) fail("the index has the key \"weight_map\" twice");
    return true;
  }

  bool string(std::string& text) override {
    if (!in_map_ || depth_ != 2) return other("text");
    if (!names_.insert(key_).second) fail("the index lists tensor {} twice", quote(key_));
    const std::filesystem::path shard = text;
    if (!stays_in_folder(shard)) {
      fail("tensor {} has the shard {}, but needs one inside the index's folder", quote(key_), quote(text));
    }
    shards[shard.lexically_normal()].push_back(key_);
    return true;
  }

  bool start_object(std::size_t /*elements*/) override { return (depth_ < 2 || other("an object")) && nest(1); }
  bool start_array(std::size_t /*elements*/) override { return other("a list") && nest(1); }
  bool end_object() override { return nest(-1); }
  bool end_array() override { return nest(-1); }
  bool number_unsigned(std::uint64_t /*number*/) override { return other("a number"); }
  bool null() override { return other("null"); }

 private:
  bool nest(int levels) {
    depth_ += levels;
    return true;
  }

  bool other(std::string_view got) override {
    if (!in_map_) return true;
    if (depth_ == 1) fail("the index has {} for \"weight_map\", but needs an object", got);
    fail("the index has {} for tensor {}, but needs the name of a shard", got, quote(key_));
  }

  int depth_ = 0;
  bool in_map_ = false, seen_map_ = false;
  std::string key_;
  std::unordered_set<std::string> names_;
};

}  // namespace

ShardIndex parse_shard_index(std::string text) {
  IndexReader reader;
  reader.parse(std::move(text));
  if (reader.shards.empty()) fail("it is JSON with no tensor in a \"weight_map\", but needs to be an index of shards");
  return std::move(reader.shards);
}

}  // namespace norma::io
