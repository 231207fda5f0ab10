// From the bytes of a CSV file to its cells and numbers.
#include <sys/stat.h>

#include "examples/apps/data/number.hpp"
#include "examples/apps/data/text.hpp"
#include "tests/data/scratch.hpp"

using namespace data_test;

namespace {

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string utf16(std::string_view latin1, bool big_endian) {
  std::string bytes = big_endian ? "\xfe\xff" : "\xff\xfe";
  for (const char c : latin1) bytes += big_endian ? std::string{0, c} : std::string{c, 0};
  return bytes;
}

}  // namespace

CPU_TEST("data: a CSV file gives the same samples however it was saved") {
  const Scratch scratch;
  const std::string header = "größe,price,shade,label\n";
  const auto rows = [](const char* pattern) {
    return lines(20, [&](int i) {
      return fmt::format(fmt::runtime(pattern), i * 7 % 11, 100 + i, i % 3 == 0 ? "café" : "red",
                         i < 8 ? "bär" : "owl");
    });
  };
  const std::string body = rows("{}.5,1{},{},{}");
  const std::string plain = header + body;
  const auto latin1 = [](const std::string& text) {
    return replaced(replaced(replaced(replaced(text, "ö", "\xf6"), "ß", "\xdf"), "é", "\xe9"), "ä", "\xe4");
  };
  const std::string semicolons = replaced(header, ",", ";");
  const Dataset expected = scratch.table(plain);
  REQUIRE(expected.train.x.shape() == Shape{16, 4});

  const std::map<std::string, std::string> forms = {
      {"semicolons", replaced(plain, ",", ";")},
      {"tabs", replaced(plain, ",", "\t")},
      {"bars", replaced(plain, ",", "|")},
      {"decimal commas", semicolons + rows("{},5;1{};{};{}")},
      {"decimal commas in quotes", header + rows("\"{},5\",1{},{},{}")},
      {"thousands points", semicolons + rows("{},5;1.{} €;{};{}")},
      {"thousands commas", header + rows("{}.5,\"$1,{}\",{},{}")},
      {"byte order mark", "\ufeff" + plain},
      {"UTF-16LE", utf16(latin1(replaced(plain, "\n", "\r\n")), false)},
      {"UTF-16BE", utf16(latin1(plain), true)},
      {"CR", replaced(plain, "\n", "\r")},
      {"no last line end", plain.substr(0, plain.size() - 1)},
      {"quotes", '"' + replaced(replaced(plain, ",", "\",\""), "\n", "\"\n\"") + '"'},
      {"spaces", replaced(plain, ",", " , ")},
      {"empty rows", replaced(plain, "\n", "\n\n,,,\n  \n")},
      {"an empty last column", replaced(plain, "\n", ",\n")},
      {"an empty last column below the header", header + replaced(body, "\n", ",\n")},
      {"a title", "Label,,,\n\"Birds\", and bears; 2024\nTarget:,label\n\n" + plain},
      {"Excel's first line", "sep=:\n" + replaced(plain, ",", ":")},
      {"the header's case", "GRÖSSE , Price,SHADE, Label\n" + body},
      {"an accent apart", header + std::string(body).replace(body.find("é"), 2, "e\u0301")},
      {"the order of the columns", "label,shade,price,größe\n" + rows("{3},{2},1{1},{0}.5")},
      {"totals", plain + "105,22190,,\n"},
      {"totals in the label's column", plain + "105,22190,,Total\n"},
  };
  for (const auto& form : forms) {
    CAPTURE(form.first);
    const Dataset data = scratch.table(form.second);
    CHECK(identical({data.train.x, data.train.labels, data.test.x, data.test.labels},
                    {expected.train.x, expected.train.labels, expected.test.x, expected.test.labels}));
    CHECK(data.class_names == Strings{"bär", "owl"});
  }
  CHECK(identical(read_dataset({scratch.append_gzip("t.csv.gz", plain), "LABEL"}).train.x, expected.train.x));
  CHECK_NOTE(scratch.table(forms.at("a title")), "passed over 3 rows above the header, line 5");
}

CPU_TEST("data: numbers as spreadsheets show them") {
  const std::map<std::string, double> numbers = {
      {"-1.5e3", -1500}, {"+.5", 0.5},    {"5.", 5},       {"1,234,567.5", 1234567.5},
      {"1 234", 1234},   {"1'234", 1234}, {"−2", -2},      {"-$3", -3},
      {"$-3", -3},       {"50 %", 0.5},   {"(4.5)", -4.5}, {"4.5-", -4.5},
      {"1E-999", 0},     {"1e999", kInf}, {"007", 7}};
  for (const auto& number : numbers) CHECK_MESSAGE(parse_number(number.first, '.') == number.second, number.first);
  CHECK(parse_number("1.234,5", ',') == 1234.5);
  for (const std::string text : {"", "-", ".", "()", "1,23", "0,123", "1234,567", "1,2345", "1.2.3", "1e", "0x10",
                                 "--1", "-1-", "1 2", "10²", "2024-01-31", "12 kg", "nan"}) {
    CHECK_MESSAGE(!parse_number(text, '.'), text);
  }
}

CPU_TEST("data: what is unclear in a CSV file gets its line, its column and the cause") {
  const Scratch scratch;
  const std::string start = "x,label\n1,a\n2,b\n3,a\n";
  CHECK_ERROR(scratch.table(start + "\r\n4o,b\n"), "line 6, column \"x\": \"4o\" is not a number");
  CHECK_ERROR(scratch.table(start + "4,\"b\r\nc\"\n#DIV/0!,b\n"), "line 7, column \"x\": \"#DIV/0!\" is not");
  CHECK_ERROR(scratch.table(start + "-inf,b\n"), "line 5, column \"x\": \"-inf\" is too large");
  CHECK_ERROR(scratch.table(start + "\"1,234\",b\n"), "line 5, column \"x\": \"1,234\" is ambiguous");
  CHECK_ERROR(scratch.table(replaced(start, ",", ";") + "1.234;b\n"), "line 5, column \"x\": \"1.234\" is ambiguous");
  CHECK_ERROR(scratch.table("x;label\n1,234;a\n2.345;a\n3,456;b\n"), "\"1,234\" is ambiguous");
  CHECK_ERROR(scratch.table(start + "1.5,b\n\"2,5\",b\n"), "\"2,5\" has another decimal mark than \"1.5\" on line 5");
  CHECK_ERROR(scratch.table(start + "4,5,b\n"), "line 5 has 3 cells, but the table has 2");
  CHECK_ERROR(scratch.table(start + "4,5,\n"), "line 5 has 3 cells, but the table has 2");
  CHECK_ERROR(scratch.table(start + "4"), "line 5 has 1 cell, but the table has 2");
  CHECK_ERROR(scratch.table(start + "4,\"b\n5,a\n"), "line 5, column 2: a quote opens here");
  CHECK_ERROR(scratch.table(start + "4,\"b\n5,\"a\n"), "line 5, column 2: text follows the closing quote");
  CHECK_ERROR(scratch.table("x,label,X\n1,a,2\n"), "line 1, column 3: an earlier column is also named \"X\"");
  CHECK_ERROR(scratch.table("x,,label\n1,2,a\n"), "line 2, column 2: \"2\" stands in a column that has no name");
  CHECK_ERROR(scratch.table("Title\nx;kind\n1;a\n"), "has no column \"label\". Line 2 has the columns \"x\", \"kind\"");
  CHECK_ERROR(scratch.table("1,2,a\n3,4,label\n5,6,a\n"), "has no column \"label\"");
  CHECK_ERROR(read_dataset({scratch.write("t.csv", start)}), "needs --label");
  CHECK_ERROR(scratch.table("x,label\n"), "has no rows");
  CHECK_ERROR(scratch.table(" \n\n"), "is empty");
  CHECK_ERROR(scratch.table("PK\3\4"), "is a workbook");
  CHECK_ERROR(scratch.table(start + '\0'), "line 5 has a zero byte");
  CHECK_ERROR(scratch.table(start + "4,\x81\n", {.encoding = "windows-1252"}), "line 5 is not windows-1252 text");
  CHECK_ERROR(scratch.table("\ufeff" + start + "4,\xe9\n"), "line 5 is not UTF-8 text. The file's byte order mark");
  CHECK_ERROR(scratch.table(utf16(start, false) + "x"), "line 5 is not UTF-16 text");
}

CPU_TEST("data: users' text is safe to print") {
  CHECK(printable("é猫\x1b[2J\r\xff\u009b\u2028") == "é猫\\x1b[2J\\x0d\\xff\\xc2\\x9b\\xe2\\x80\\xa8");
  CHECK(quote(std::string(59, 'a') + "éé") == '"' + std::string(59, 'a') + "...\"");
  const Scratch scratch;
  CHECK_ERROR(scratch.table("\x1b[2J,label\n1,a\n2,b\n\a,a\n"), "column \"\\x1b[2J\": \"\\x07\"");
}

CPU_TEST("data: a file past a limit is refused before it is read") {
  const Scratch scratch;
  const fs::path sparse = scratch.write("sparse.csv", "x,label\n");
  fs::resize_file(sparse, int64_t{3} << 30);
  CHECK_ERROR(read_dataset({sparse, "label"}), "has more than 2 GiB of text");
  CHECK_ERROR(scratch.table("x,label" + std::string(200'000, ',')), "at most 200000 cells");

  // Members of 1 MiB of zeros each, 4 GiB in all, after the header of an IDX file of that size.
  std::ifstream packed(scratch.append_gzip("member.gz", std::string(1 << 20, '\0')), std::ios::binary);
  const std::string member(std::istreambuf_iterator<char>(packed), {});
  const fs::path bomb = scratch.append_gzip("train-images-idx3-ubyte.gz", {"\0\0\x08\3\0\0\x10\0\0\0\4\0\0\0\4\0", 16});
  std::ofstream stream(bomb, std::ios::binary | std::ios::app);
  for (int i = 0; i < 4096; ++i) stream << member;
  stream.close();
  scratch.write("train-labels-idx1-ubyte", "");
  CHECK_ERROR(read_dataset({bomb, "label"}), "unpacks to more than 200 times its size");
  CHECK_ERROR(read_dataset({scratch.path}), "unpacks to more than 200 times its size");

  REQUIRE(mkfifo((scratch.path / "pipe.csv").c_str(), 0600) == 0);
  CHECK_ERROR(read_dataset({scratch.path / "pipe.csv", "label"}), "is a pipe or a device");
  CHECK_ERROR(read_dataset({scratch.path / "none.csv", "label"}), "cannot be opened: No such file");
  CHECK_ERROR(read_dataset({scratch.path / "none"}), "there is no such folder");
  CHECK_ERROR(read_dataset({scratch.path, "label"}), "is a folder, but --label");
}
