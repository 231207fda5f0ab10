#include "core/io/header.hpp"

#include <algorithm>
#include <norma/format.hpp>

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

/// Fields other than the three are passed over, as Python does.
Entry read_entry(const std::string& name, const Json& fields) {
  const auto field = [&](const char* key) -> const Json& {
    if (!fields.contains(key)) fail("tensor {} has no {:?}, but needs one", quote(name), key);
    return fields[key];
  };
  const auto numbers = [&](const char* key) {
    const Json& list = field(key);
    const auto refuse = [&](const Json& got) {
      fail("tensor {} has {} in {:?}, but needs a list of numbers from 0 to 2^63 - 1", quote(name), kind_of(got), key);
    };
    if (!list.is_array()) refuse(list);
    for (const Json& number : list) {
      if (!number.is_number_unsigned() || number.get<uint64_t>() > INT64_MAX) refuse(number);
    }
    return list.get<std::vector<std::int64_t>>();
  };

  const Json& dtype = field("dtype");
  if (!dtype.is_string()) fail("tensor {} has {} in \"dtype\", but needs text", quote(name), kind_of(dtype));
  const std::span<const StoredType> types = stored_types();
  const auto type = std::ranges::find(types, dtype.get<std::string>(), &StoredType::name);
  if (type == types.end()) {
    std::vector<std::string_view> names(types.size());
    std::ranges::transform(types, names.begin(), &StoredType::name);
    fail("tensor {} has dtype {}, but needs one of {}", quote(name), quote(dtype.get<std::string>()),
         fmt::join(names, ", "));
  }
  const std::vector<std::int64_t> sizes = numbers("shape"), offsets = numbers("data_offsets");
  if (sizes.size() > kMaxRank) fail("tensor {} has more axes than the limit of {}", quote(name), kMaxRank);
  if (offsets.size() != 2)
    fail("tensor {} has {} in \"data_offsets\", but needs two numbers", quote(name),
         offsets.size() < 2 ? "fewer than two" : "more than two");
  return {name, &*type, sizes, static_cast<uint64_t>(offsets[0]), static_cast<uint64_t>(offsets[1])};
}

Metadata read_metadata(const Json& pairs) {
  if (pairs.size() > kMaxMetadataKeys) fail("the metadata passes the limit of {} keys", kMaxMetadataKeys);
  for (const auto& [key, value] : pairs.items()) {
    if (!value.is_string()) fail("the metadata has {} for {}, but needs text", kind_of(value), quote(key));
  }
  return pairs.get<Metadata>();
}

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
    const StoredType& type = *std::ranges::find(stored_types(), tensor.dtype(), &StoredType::dtype);
    header.entries.push_back({name, &type, tensor.shape()});
  }
  std::ranges::stable_sort(header.entries, {}, &Entry::type);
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
  screen_json("the header", text);  // so that no file is written that cannot be read
  return text;
}

Header parse_header(std::string text, uint64_t data_bytes) {
  const Json members = parse_json("the header", std::move(text));
  if (!members.is_object()) fail("the header is {}, but needs to be a JSON object", kind_of(members));
  Header header;
  std::vector<Entry>& entries = header.entries;
  for (const auto& [key, value] : members.items()) {
    if (key == kMetadataKey && value.is_null()) continue;
    if (!value.is_object()) fail("the header has {} for {}, but needs an object", kind_of(value), quote(key));
    if (key == kMetadataKey) {
      header.metadata = read_metadata(value);
    } else {
      entries.push_back(read_entry(key, value));
    }
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  check_layout(entries, data_bytes);
  return header;
}

}  // namespace norma::io
