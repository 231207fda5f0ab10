#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <fstream>
#include <future>
#include <set>

#include "tests/support/folder.hpp"
#include "tests/support/test.hpp"

namespace {

using Names = std::set<std::string>;

struct Scratch : TemporaryFolder {
  Names names() const {
    Names found;
    for (const auto& entry : fs::directory_iterator(path)) found.insert(entry.path().filename());
    return found;
  }

  /// `file` with these parts, whether or not they agree.
  const fs::path& holding(const std::string& header, const std::string& data, std::uint64_t length) const {
    std::ofstream(file).write(reinterpret_cast<const char*>(&length), 8) << header << data;
    return file;
  }
  const fs::path& holding(const std::string& header, const std::string& data = "") const {
    return holding(header, data, header.size());
  }

  fs::path file = path / "file";
};

std::string entry(std::string_view name, std::string_view shape, std::string_view offsets, const char* dtype = "U8") {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype, shape, offsets);
}

template <class... Members>
std::string object(const Members&... members) {
  return fmt::format("{{{}}}", fmt::join(std::vector<std::string>{members...}, ","));
}

void check_same(const StateDict& loaded, const StateDict& expected, Device device) {
  CHECK(loaded.size() == expected.size());
  for (const auto& [name, tensor] : expected) {
    CHECK(loaded.at(name).device() == device);
    CHECK(identical(loaded.at(name), tensor));
  }
}

/// While it lives, a write past `bytes` fails, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  sighandler_t handler_;
  rlimit before_{};
};

}  // namespace

DEVICE_TEST("safetensors: Python's file is read, and written again byte for byte") {
  const fs::path fixture = NORMA_SOURCE_DIR "/tests/files/python.safetensors";
  StateDict tensors = {{"scalar", full({}, -1.5)},
                       {"empty", zeros({2, 0, 3})},
                       {"größe \"\\\n\x01/", from_vector(std::vector{-(int64_t{1} << 53) - 1}, 1)}};
  for (int i = 0; i <= static_cast<int>(DType::boolean); ++i) {
    const auto dtype = static_cast<DType>(i);
    const Tensor numbers = arange(15, {.device = device}).reshape({3, 5}) * 2.5;
    tensors[dtype == DType::boolean ? "boolean" : fmt::to_string(dtype)] = numbers.to(dtype);
  }
  check_same(load_safetensors(fixture, device), tensors, device);
  CHECK(load_metadata(fixture) == Metadata{{"format", "pt"}});

  const Scratch scratch;
  save_safetensors(scratch.file, tensors, {{"format", "pt"}});
  CHECK(contents(scratch.file) == contents(fixture));
}

DEVICE_TEST("safetensors: views, ties, special values and tensors of several pieces come back") {
  const Scratch scratch;
  const Tensor weight = randn({3, 5}, {.device = device}).set_requires_grad();
  const StateDict tensors = {{"weight", weight},
                             {"tied", weight},
                             {"transposed", weight.transpose(0, 1)},
                             {"row", weight.slice(0, 1, 2)},
                             {"stepped", weight.to(DType::bf16).slice(1, 1, 5, 2)},
                             {"expanded", ones({1, 2}, {DType::i32, device}).expand({3, 2})},
                             {"special", tensor({kNan, kInf, -0.0, 5e-324}, {DType::f64, device})},
                             {"eight axes", ones({1, 2, 1, 2, 1, 2, 1, 2}, {DType::u8, device})},
                             {"large", arange(1'100'001, {DType::i64, device})},
                             {"", zeros(0)},
                             {std::string("a\0b", 3), zeros({})}};
  const Metadata metadata = {{"", ""}, {"__metadata__", "{\"x\": [1]}\n"}, {"größe", "\\"}};
  save_safetensors(scratch.file, tensors, metadata);
  const StateDict loaded = load_safetensors(scratch.file, device);
  check_same(loaded, tensors, device);
  CHECK_FALSE(loaded.at("weight").requires_grad());
  CHECK(load_metadata(scratch.file) == metadata);

  save_safetensors(scratch.path / "again", load_safetensors(scratch.file), metadata);
  CHECK((contents(scratch.path / "again") == contents(scratch.file)));
  save_safetensors(scratch.file, {});
  CHECK(load_safetensors(scratch.file).empty());
  CHECK(load_metadata(scratch.file).empty());
}

DEVICE_TEST("safetensors: a boolean is 0 or 1, in the file and from it") {
  const Scratch scratch;
  const std::string bytes("\0\1\2\xFF", 4), tidy("\0\1\1\1", 4);
  const Tensor loaded = load_safetensors(scratch.holding(object(entry("a", "4", "0,4", "BOOL")), bytes), device)["a"];
  CHECK(values(from_blob(loaded.data_ptr(), 4, {DType::u8, device})) == Values{0, 1, 1, 1});
  save_safetensors(scratch.file, {{"a", from_blob(bytes.data(), 4, {DType::boolean})}});
  CHECK(contents(scratch.file).ends_with(tidy));
}

DEVICE_TEST("safetensors: narrow integers are widened exactly") {
  const Scratch scratch;
  const std::string bytes("\0\0\0\x80\xFF\xFF\xFF\xFF\1\0\xFF\x7F", 12);
  const auto check = [&](const char* type, DType dtype, const Values& expected) {
    INFO(std::string(type));
    scratch.holding(object(entry("a", std::to_string(expected.size()), "0,12", type)), bytes);
    const Tensor loaded = load_safetensors(scratch.file, device).at("a");
    CHECK((loaded.dtype() == dtype && loaded.device() == device));
    CHECK(values(loaded) == expected);
  };
  check("I8", DType::i32, {0, 0, 0, -128, -1, -1, -1, -1, 1, 0, -1, 127});
  check("I16", DType::i32, {0, -32768, -1, -1, 1, 32767});
  check("U16", DType::i32, {0, 32768, 65535, 65535, 1, 32767});
  check("U32", DType::i64, {2147483648, 4294967295, 2147418113});

  // Several pieces, and a tensor after them.
  std::string many(1'100'001, 0);
  for (std::size_t i = 0; i < many.size(); ++i) many[i] = static_cast<char>(i % 251);
  scratch.holding(object(entry("a", "1100001", "0,1100001", "I8"), entry("b", "", "1100001,1100002")), many + '\7');
  const StateDict loaded = load_safetensors(scratch.file, device);
  const auto* first = reinterpret_cast<const std::int8_t*>(many.data());
  CHECK((values(loaded.at("a")) == Values(first, first + many.size())));
  CHECK(loaded.at("b").item<int>() == 7);
}

DEVICE_TEST("safetensors: every F8 value is widened exactly") {
  // The file has each of the 256 bytes in each kind, and beside it the f32 values that ml_dtypes gives them.
  const StateDict loaded = load_safetensors(NORMA_SOURCE_DIR "/tests/files/float8.safetensors", device);
  for (const std::string kind : {"F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"}) {
    INFO(kind);
    CHECK(loaded.at(kind).dtype() == DType::bf16);
    const Tensor got = loaded.at(kind).to(DType::f32), expected = loaded.at(kind + " as f32");
    CHECK(got.numel() == 256);
    CHECK(identical(got, expected));
    CHECK(identical(1 / got, 1 / expected));  // the sign of zero
  }
}

DEVICE_TEST("safetensors: shards are read through their index") {
  const Scratch scratch;
  const StateDict all = {{"a", randn({2, 3})}, {"b", arange(4, {DType::i64})}, {"c", randn(5)}, {"unlisted", ones(1)}};
  fs::create_directory(scratch.path / "more");
  save_safetensors(scratch.path / "one", {{"a", all.at("a")}, {"c", all.at("c")}}, {{"format", "pt"}});
  save_safetensors(scratch.file, {{"b", all.at("b")}, {"unlisted", ones(1)}}, {{"format", "np"}, {"k", "v"}});
  fs::create_symlink("../file", scratch.path / "more/two");
  write_file(scratch.path / "model.safetensors.index.json", R"({
    "metadata": {"total_size": 80, "weight_map": {"x": "none"}, "other": [null, -1.5, {"y": []}]},
    "weight_map": {"a": "one", "b": "more/two", "c": "./one"}, "note": "text"})");
  for (const char* name : {"model.safetensors.index.json", "model.safetensors"}) {
    check_same(load_safetensors(scratch.path / name, device), all, device);
    CHECK(load_metadata(scratch.path / name) == Metadata{{"format", "np"}, {"k", "v"}});
  }
  // A whole file comes before an index, and is one whatever its name.
  for (const char* name : {"model.safetensors", "whole.index.json"}) {
    save_safetensors(scratch.path / name, {{"d", ones(2)}});
    check_same(load_safetensors(scratch.path / name, device), {{"d", ones(2)}}, device);
  }
  std::string header = object(entry("a", "1", "0,1"));
  header.resize('{', ' ');  // so the file starts as JSON does
  CHECK(load_safetensors(scratch.holding(header, "1")).size() == 1);
}

CPU_TEST("safetensors: a bad index gets its cause") {
  const Scratch scratch;
  save_safetensors(scratch.path / "one", {{"a", ones(1)}});
  save_safetensors(scratch.path / "two", {{"a", ones(1)}, {"b", ones(1)}});
  write_file(scratch.path / "pointer", "version 1 of a pointer");
  const auto index = [](const std::string& pairs) { return R"({"weight_map":{)" + pairs + "}}"; };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {index(R"("a":"one","b":"three")"), R"(its shard "three" is missing)"},
      {index(R"("a":"one","b":"one")"), R"(lists tensor "b" in "one", which lacks it)"},
      {index(R"("a":"one","b":"two")"), R"("a" is in both "one" and "two")"},
      {index(R"("a":"one","a":"two")"), R"(the index has the key "a" twice)"},
      {index(R"("a":"../one")"), "inside the index's folder"},
      {index(R"("a":"more/../../one")"), "inside the index's folder"},
      {index(R"("a":")" + (scratch.path / "one").string() + '"'), "inside the index's folder"},
      {index(R"("a":"one\u0000")"), "inside the index's folder"},
      {index(R"("a":"")"), "inside the index's folder"},
      {index(R"("a":"pointer")"), "Git LFS"},
      {index(R"("a":"file")"), "its header claims"},
      {index(R"("a":1)"), R"(a number for tensor "a", but needs the name of a shard)"},
      {index(R"("a":{"file":"one"})"), "an object for tensor"},
      {index(""), R"(no tensor in a "weight_map")"},
      {R"({"hidden_size": 768})", R"(no tensor in a "weight_map")"},
      {R"({"weight_map":["one"]})", R"(a list for "weight_map", but needs an object)"},
      {R"({"weight_map":{"a":"one"},"weight_map":{}})", R"("weight_map" twice)"},
      {R"({"weight_map":{"a":"one")", "the index is not valid JSON"},
      {R"({"other":)" + std::string(100'000, '['), "the index is nested past the limit"}};
  for (const auto& [text, cause] : cases) {
    write_file(scratch.file, text);
    CHECK_ERROR(load_safetensors(scratch.file), cause);
    CHECK_ERROR(load_metadata(scratch.file), cause);
  }
}

CPU_TEST("safetensors: other writers' freedoms are read") {
  const Scratch scratch;
  const std::string header = " {\r\n\t" + entry("late", "1", "1,5", "I32") + ",\n\"__metadata__\": null," +
                             R"("\u00e9\"": {"data_offsets": [0, 1], "x": [{"shape": -1.5}], "shape": [], )" +
                             R"("y": "z", "dtype": "U8"}, )" + entry("none", "0", "1,1") + "}\n ";
  const StateDict loaded = load_safetensors(scratch.holding(header, std::string("\7\1\1\0\0", 5)));
  check_same(loaded,
             {{"late", full(1, 257, {DType::i32})}, {"é\"", full({}, 7, {DType::u8})}, {"none", zeros(0, {DType::u8})}},
             Device::cpu());
}

CPU_TEST("safetensors: a bad header gets its cause") {
  const Scratch scratch;
  const std::string a = entry("a", "4", "0,4"), deep(100'000, '[');
  const std::vector<std::pair<std::string, std::string>> cases = {
      {object(a, entry("b", "2", "2,4")), R"("b" has offsets [2, 4], which overlap those of "a")"},
      {object(a, entry("b", "0", "2,2")), "overlap"},
      {object(entry("a", "1", "0,1"), entry("b", "2", "2,4")), "leave a hole from offset 1"},
      {object(entry("a", "3", "1,4")), "leave a hole from offset 0"},
      {object(entry("a", "3", "0,3")), "need to fill the 4 bytes"},
      {object(entry("a", "1000000000000", "0,1000000000000")), "pass the end of the 4 bytes"},
      {object(entry("a", "2", "0,4", "F32")), "F32 [2] needs 8 bytes"},
      {object(entry("a", "4", "4,0")), "needs 4 bytes"},
      {object(a, entry("\\u0061", "0", "4,4")), R"(the key "a" twice)"},
      {object(a, R"("__metadata__":{"k":"1","k":"2"})"), R"(the key "k" twice)"},
      {object(a, R"("__metadata__":{})", R"("__metadata__":{})"), "twice"},
      {R"({"a":{"dtype":"U8","dtype":"U8"}})", R"(the key "dtype" twice)"},
      {object(entry("a", "4611686018427387905", "0,4", "F32")), "overflows"},
      {object(a, entry("b", "0,4294967296,4294967296", "4,4")), "overflows"},
      {object(entry("a", "9223372036854775808", "0,4")), "overflows"},
      {object(entry("a", "4", "0,18446744073709551620")), "overflows"},
      {object(entry("a", "-4", "0,4")), R"(a negative number in "shape")"},
      {object(entry("a", "4.0", "0,4")), "a fraction"},
      {object(entry("a", "4", "4")), "fewer than two"},
      {object(entry("a", "4", "0,4,4")), "more than two"},
      {object(entry("a", "1,1,1,1,1,1,1,1,4", "0,4")), "limit of 8"},
      {object(entry("a", "4", "0,4", "U64")), R"(dtype "U64", but needs one of I64, F64)"},
      {object(entry("a", "4", "0,4", "I16")), "I16 [4] needs 8 bytes"},
      {object(entry("a", "0,4611686018427387904", "0,0", "I8"), entry("b", "4", "0,4")), "overflows"},
      {object(entry("a", "4", "0,4", "\\u001b[2J")), R"(dtype "\x1b[2J")"},
      {R"({"a":{"dtype":"U8","shape":[4]}})", R"(no "data_offsets")"},
      {R"({"a":{"dtype":4}})", R"(a number in "dtype")"},
      {R"({"a":null})", "needs an object"},
      {R"({"__metadata__":{"k":1}})", R"(a number for "k", but needs text)"},
      {R"({"__metadata__":{"k":{}}})", "needs text"},
      {"[]", "needs to be a JSON object"},
      {object(entry("a", "[4]", "0,4")), R"(a list in "shape")"},
      {R"({"a":{"other":)" + deep, "nested past the limit"},
      {object(entry("a", "1e999", "0,4")), "overflows"},
      {"", "not valid JSON"},
      {"{" + a, "not valid JSON"},
      {object(a) + "{}", "not valid JSON"},
      {object(a) + '\0', "not valid JSON"},
      {"\xEF\xBB\xBF" + object(a), "not valid JSON"},
      {object(entry("\xFF", "4", "0,4")), "not valid JSON"},
      {object(entry("a\nb", "4", "0,4")), "not valid JSON"}};
  for (const auto& [header, cause] : cases) {
    scratch.holding(header, "1234");
    CHECK_ERROR(load_safetensors(scratch.file), cause);
    CHECK_ERROR(load_metadata(scratch.file), "load_metadata: \"" + scratch.file.string());
  }
  CHECK(error_of([&] { (void)load_safetensors(scratch.holding(object(entry(deep, "1", "0,2")))); }).size() < 500);
}

CPU_TEST("safetensors: a header is limited by the number of its values, and a long text is only one") {
  const Scratch scratch;
  std::string commas;
  commas.resize(21'000'001, ',');
  CHECK_ERROR(load_safetensors(scratch.holding(commas)), "passes the limit of 21000000 values");
  save_safetensors(scratch.file, {}, {{"k", commas}});
  CHECK((load_metadata(scratch.file).at("k") == commas));
}

CPU_TEST("safetensors: what is no such file is refused before it is read") {
  const Scratch scratch;
  CHECK_ERROR(load_safetensors(scratch.file), "No such file");
  CHECK_ERROR(load_safetensors(scratch.path), "it is a folder");
  REQUIRE(mkfifo((scratch.path / "pipe").c_str(), 0600) == 0);
  CHECK_ERROR(load_safetensors(scratch.path / "pipe"), "a pipe");
  CHECK_ERROR(load_safetensors(scratch.holding("{}", "", 3)), "claims 3 bytes, but only 2 follow");
  CHECK_ERROR(load_safetensors(scratch.holding("{}", "", 100'000'001)), "the limit is 100000000");
  CHECK_ERROR(load_safetensors(scratch.holding("{}", "", UINT64_MAX)), "the limit is 100000000");
  write_file(scratch.file, "version 1 of a pointer");
  CHECK_ERROR(load_safetensors(scratch.file), "Git LFS");

  save_safetensors(scratch.file, {{"a", ones(3)}}, {{"k", "v"}});
  for (auto size = file_size(scratch.file); size > 0; --size) {
    resize_file(scratch.file, size - 1);
    CHECK_ERROR(load_safetensors(scratch.file), "cannot be read");
  }
}

CPU_TEST("safetensors: a save that fails leaves the old file, and nothing else") {
  const Scratch scratch;
  write_file(scratch.file, "old");
  CHECK_ERROR(save_safetensors(scratch.file, {{"__metadata__", ones(1)}}), "keeps that name");
  CHECK_ERROR(save_safetensors(scratch.file, {{"a", Tensor()}}), R"(save_safetensors: "a" is undefined)");
  CHECK_ERROR(save_safetensors(scratch.file, {{"a\xFF", ones(1)}}), R"(the name "a\xff" is not UTF-8)");
  CHECK_ERROR(save_safetensors(scratch.file, {}, {{"k", "\xC3"}}), "the metadata value");
  const std::string message = error_of([&] {
    const FileSizeLimit full_disk(1000);
    save_safetensors(scratch.file, {{"a", ones(1000)}});
  });
  CHECK(message.ends_with("cannot be written: File too large"));
  CHECK(contents(scratch.file) == "old");
  CHECK(scratch.names() == Names{"file"});
}

CPU_TEST("write_file: links and modes stay, and a killed writer's draft goes") {
  const Scratch scratch;
  fs::create_symlink("file", scratch.path / "near");
  fs::create_symlink(scratch.path / "near", scratch.path / "far");
  write_file(scratch.path / "far", "first");
  CHECK(contents(scratch.file) == "first");

  permissions(scratch.file, fs::perms{0640});
  std::ofstream(scratch.path / ".file.norma-tmp") << "half of a longer file";
  write_file(scratch.path / "far", "second");
  CHECK(contents(scratch.file) == "second");
  CHECK(status(scratch.file).permissions() == fs::perms{0640});
  CHECK((is_symlink(scratch.path / "far") && is_symlink(scratch.path / "near")));
  CHECK(scratch.names() == Names{"far", "file", "near"});

  write_file(scratch.path / std::string(255, 'n'), "");
  CHECK(file_size(scratch.path / std::string(255, 'n')) == 0);
}

CPU_TEST("write_file: only a file is replaced") {
  const Scratch scratch;
  CHECK_ERROR(write_file(scratch.path, ""), "it is a folder");
  CHECK_ERROR(write_file(scratch.path / "none" / "file", ""), "No such file");
  CHECK_ERROR(write_file("", ""), "No such file");
  REQUIRE(mkfifo((scratch.path / "pipe").c_str(), 0600) == 0);
  CHECK_ERROR(write_file(scratch.path / "pipe", ""), "a pipe");
  fs::create_symlink("loop", scratch.path / "loop");
  CHECK_ERROR(write_file(scratch.path / "loop", ""), "symbolic links");
  fs::create_symlink("elsewhere", scratch.path / ".file.norma-tmp");
  CHECK_ERROR(write_file(scratch.file, ""), "is in the way");
  CHECK(scratch.names() == Names{".file.norma-tmp", "loop", "pipe"});
}

CPU_TEST("write_file: writers of one path take turns") {
  const Scratch scratch;
  const auto writes_whole_files = [&](char letter) {
    bool whole = true;
    for (int i = 0; i < 15; ++i) {
      write_file(scratch.file, std::string(20'000, letter));
      const std::string found = contents(scratch.file);
      whole = whole && found == std::string(20'000, found[0]);
    }
    return whole;
  };
  std::vector<std::future<bool>> writers;
  for (const char letter : {'a', 'b', 'c'})
    writers.push_back(std::async(std::launch::async, writes_whole_files, letter));
  for (auto& writer : writers) CHECK(writer.get());
  CHECK(scratch.names() == Names{"file"});
}
