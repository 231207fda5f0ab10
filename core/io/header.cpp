#include "core/io/header.hpp"

#include <algorithm>
#include <array>
#include <norma/format.hpp>
#include <unordered_set>

#include "core/base/fail.hpp"
#include "core/io/file.hpp"
#include "core/io/json.hpp"

namespace norma::io {
namespace {

using std::uint64_t;

constexpr std::string_view kMetadataKey = "__metadata__";

uint64_t bytes_of(const Entry& entry) {
  std::int64_t bytes = size_of(entry.type->dtype);  // as it is loaded, which may be wider
  for (const std::int64_t size : entry.shape) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      fail("the size of tensor {}, {} {}, overflows; it needs to be below 2^63 bytes", quote(entry.name),
           entry.type->name, entry.shape);
    }
  }
  return entry.shape.numel() * entry.type->bytes;
}

std::string json_string(std::string_view what, const std::string& text) {
  try {
    return Json(text).dump();
  } catch (const Json::type_error&) {
    fail("{} {} is not UTF-8, but needs to be", what, quote(text));
  }
}

/// Takes the parser's events and throws at the first that is out of place, so no tree is ever built.
class Reader : public JsonReader {
 public:
  Reader() : JsonReader("the header") {}

  Header header;

  bool key(std::string& key) override {
    key_ = std::move(key);
    if (place_ == Place::top && !names_.insert(key_).second) fail("the header has the key {} twice", quote(key_));
    if (place_ == Place::tensor) note_field();
    return true;
  }

  bool start_object(std::size_t /*elements*/) override {
    if (place_ == Place::outside) return go(Place::top);
    if (place_ != Place::top) return enter_ignored("an object");
    if (key_ == kMetadataKey) return go(Place::metadata);
    header.entries.push_back({std::move(key_)});
    seen_ = {};
    return go(Place::tensor);
  }

  bool end_object() override {
    if (place_ == Place::ignored) return end_array();
    for (int field = 0; place_ == Place::tensor && field < kOther; ++field) {
      if (!seen_[field]) fail("tensor {} has no {:?}, but needs one", quote(entry().name), kFields[field]);
    }
    return go(Place::top);
  }

  bool start_array(std::size_t /*elements*/) override {
    if (place_ != Place::tensor || (field_ != kShape && field_ != kOffsets)) return enter_ignored("a list");
    numbers_.clear();
    return go(Place::numbers);
  }

  bool end_array() override {
    if (place_ == Place::ignored) return --ignored_depth_ > 0 || go(Place::tensor);
    if (field_ == kShape) {
      entry().shape = numbers_;
    } else {
      if (numbers_.size() != 2) other("fewer than two numbers");
      entry().begin = numbers_[0];
      entry().end = numbers_[1];
    }
    return go(Place::tensor);
  }

  bool number_unsigned(uint64_t number) override {
    if (place_ != Place::numbers) return other("a number");
    if (number > INT64_MAX) return other("a number that overflows");
    if (field_ == kOffsets && numbers_.size() == 2) return other("more than two numbers");
    if (numbers_.size() == kMaxRank)
      fail("tensor {} has more axes than the limit of {}", quote(entry().name), kMaxRank);
    numbers_.push_back(static_cast<std::int64_t>(number));
    return true;
  }

  bool string(std::string& text) override {
    if (place_ == Place::metadata) {
      if (header.metadata.size() == kMaxMetadataKeys)
        fail("the metadata passes the limit of {} keys", kMaxMetadataKeys);
      if (!header.metadata.emplace(key_, std::move(text)).second)
        fail("the metadata has the key {} twice", quote(key_));
      return true;
    }
    if (place_ != Place::tensor || field_ != kDType) return other("text");
    entry().type = stored_type_named(text);
    if (entry().type == nullptr) {
      fail("tensor {} has dtype {}, but needs one of {}", quote(entry().name), quote(text), stored_type_names());
    }
    return true;
  }

  bool null() override { return (place_ == Place::top && key_ == kMetadataKey) || other("null"); }

 private:
  enum class Place { outside, top, metadata, tensor, numbers, ignored };
  enum Field { kDType, kShape, kOffsets, kOther };
  static constexpr std::array<std::string_view, kOther> kFields = {"dtype", "shape", "data_offsets"};
  static constexpr std::array<std::string_view, kOther> kNeeds = {"text", "a list of sizes from 0 to 2^63 - 1",
                                                                  "a list of two offsets from 0 to 2^63 - 1"};
  static constexpr int kMaxIgnoredDepth = 16;

  Entry& entry() { return header.entries.back(); }
  bool go(Place place) {
    place_ = place;
    return true;
  }

  void note_field() {
    field_ = static_cast<Field>(std::find(kFields.begin(), kFields.end(), key_) - kFields.begin());
    if (field_ != kOther && std::exchange(seen_[field_], true)) {
      fail("tensor {} has the key {} twice", quote(entry().name), quote(key_));
    }
  }

  /// A value with no use here. It is an error, except in a tensor's unknown field, which Python passes over too.
  bool other(std::string_view got) override {
    if (place_ == Place::outside) fail("the header is {}, but needs to be a JSON object", got);
    if (place_ == Place::top) fail("the header has {} for {}, but needs an object", got, quote(key_));
    if (place_ == Place::metadata) fail("the metadata has {} for {}, but needs text", got, quote(key_));
    if (field_ == kOther) return true;
    fail("tensor {} has {} in {:?}, but needs {}", quote(entry().name), got, kFields[field_], kNeeds[field_]);
  }

  bool enter_ignored(std::string_view got) {
    other(got);
    if (++ignored_depth_ > kMaxIgnoredDepth) {
      fail("a field of tensor {} is nested past the limit of {} levels", quote(entry().name), kMaxIgnoredDepth);
    }
    return go(Place::ignored);
  }

  Place place_ = Place::outside;
  std::string key_;
  std::unordered_set<std::string> names_;
  Field field_ = kOther;
  std::array<bool, kOther> seen_ = {};
  std::vector<std::int64_t> numbers_;
  int ignored_depth_ = 0;
};

void check_layout(const std::vector<Entry>& entries, uint64_t data_bytes) {
  uint64_t end = 0;
  for (const Entry& entry : entries) {
    const auto refuse = [&](const std::string& cause) {
      fail("tensor {} has offsets [{}, {}], {}", quote(entry.name), entry.begin, entry.end, cause);
    };
    if (const uint64_t bytes = bytes_of(entry); entry.begin + bytes != entry.end) {
      refuse(fmt::format("but {} {} needs {} bytes", entry.type->name, entry.shape, bytes));
    }
    if (entry.begin < end) refuse(fmt::format("which overlap those of {}", quote((&entry - 1)->name)));
    if (entry.end > data_bytes) refuse(fmt::format("which pass the end of the {} bytes of data", data_bytes));
    if (entry.begin > end) refuse(fmt::format("which leave a hole from offset {}", end));
    end = entry.end;
  }
  if (end < data_bytes) fail("the tensors end at offset {}, but need to fill the {} bytes of data", end, data_bytes);
}

}  // namespace

Header plan_header(const StateDict& tensors, const Metadata& metadata) {
  if (metadata.size() > kMaxMetadataKeys)
    fail("got {} metadata keys, but the limit is {}", metadata.size(), kMaxMetadataKeys);
  Header header{.metadata = metadata};
  for (const auto& [name, tensor] : tensors) {
    if (name == kMetadataKey) fail("got a tensor named {:?}, but the format keeps that name for itself", name);
    if (!tensor.defined()) fail("{} is undefined, but needs to be a tensor", quote(name));
    header.entries.push_back({name, &stored_type_of(tensor.dtype()), tensor.shape()});
  }
  std::stable_sort(header.entries.begin(), header.entries.end(),
                   [](const Entry& a, const Entry& b) { return a.type < b.type; });
  uint64_t end = 0;
  for (Entry& entry : header.entries) {
    entry.begin = end;
    entry.end = end += bytes_of(entry);
  }
  return header;
}

std::string format_header(const Header& header) {
  std::vector<std::string> pairs, members;
  for (const auto& [key, value] : header.metadata) {
    pairs.push_back(json_string("the metadata key", key) + ':' + json_string("the metadata value", value));
  }
  if (!pairs.empty()) members.push_back(fmt::format(R"("{}":{{{}}})", kMetadataKey, fmt::join(pairs, ",")));
  for (const Entry& entry : header.entries) {
    members.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  json_string("the name", entry.name), entry.type->name, fmt::join(entry.shape, ","),
                                  entry.begin, entry.end));
  }
  std::string text = fmt::format("{{{}}}", fmt::join(members, ","));
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > kMaxHeaderBytes) {
    fail("the names and the metadata make a header of {} bytes, but the limit is {}", text.size(), kMaxHeaderBytes);
  }
  return text;
}

Header parse_header(std::string text, uint64_t data_bytes) {
  Reader reader;
  reader.parse(std::move(text));
  std::vector<Entry>& entries = reader.header.entries;
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return std::tie(a.begin, a.end) < std::tie(b.begin, b.end); });
  check_layout(entries, data_bytes);
  return std::move(reader.header);
}

}  // namespace norma::io
