// Tables that can be read in two ways get the right reading, or a message with the flag that settles them.
#include "tests/data/scratch.hpp"

using namespace data_test;

namespace {

int64_t samples_in(const Dataset& data) { return data.train.size() + data.test.size(); }

bool same_samples(const Dataset& a, const Dataset& b) {
  return identical({a.train.x, a.train.labels, a.test.x, a.test.labels},
                   {b.train.x, b.train.labels, b.test.x, b.test.labels});
}

/// 60 rows of `x` and the labels a and b.
std::string with_column(const std::function<std::string(int)>& cell) {
  return "x,label\n" + lines(60, [&](int i) { return cell(i) + (i % 2 == 0 ? ",a" : ",b"); });
}

std::string with_label(const std::function<std::string(int)>& label) {
  return "x,label\n" + lines(60, [&](int i) { return fmt::format("{},{}", i, label(i)); });
}

}  // namespace

CPU_TEST("data: spellings that are each common stay apart, and a rare slip merges") {
  const Scratch scratch;
  const auto genotype = [](int i) { return Strings{"AA", "Aa", "aa", "BB"}[i % 4]; };
  const Dataset clean = scratch.table(with_column(genotype));
  CHECK(clean.train.x.size(1) == 4);
  for (const char* slip : {"bb", "BB.", "ＢＢ"}) {
    CHECK(same_samples(scratch.table(with_column([&](int i) { return i == 59 ? slip : genotype(i); })), clean));
  }
  const Tensor x = scratch.inputs("x\nAA\nAa\naa\nBB\nbb\naA\n", clean.recipe);
  CHECK(values(sum(x.slice(0, 0, 4), 0)) == Values{1, 1, 1, 1});
  CHECK(identical(x.slice(0, 4, 5), x.slice(0, 3, 4)));
  CHECK(values(x.slice(0, 5, 6)) == Values{0, 0, 0, 0});
  CHECK(scratch.table(with_column(genotype), {.letter_case = "ignore"}).train.x.size(1) == 2);

  CHECK_ERROR(scratch.table(with_label(genotype)),
              "\"AA\" and \"Aa\", \"Aa\" and \"aa\", which are spelt almost alike. Give --case keep");
  CHECK(scratch.table(with_label(genotype), {.letter_case = "keep"}).class_names == Strings{"AA", "Aa", "aa", "BB"});
  CHECK(scratch.table(with_label(genotype), {.letter_case = "ignore"}).class_names == Strings{"AA", "BB"});
  const std::string slipped = with_label([](int i) { return i == 0 ? "CAT" : i % 2 == 0 ? "cat" : "dog"; });
  CHECK(scratch.table(slipped).class_names == Strings{"cat", "dog"});
  CHECK(scratch.table(slipped, {.letter_case = "keep"}).class_names == Strings{"CAT", "cat", "dog"});
}

CPU_TEST("data: a common label like NA may be a class") {
  const Scratch scratch;
  for (const std::string word : {"NA", "null", "?"}) {
    const std::string text = with_label([&](int i) { return i == 0 ? "" : Strings{"EU", word, "ZA"}[i % 3]; });
    CHECK_ERROR(scratch.table(text), "line 3, column \"label\": \"" + word + "\" is the label of 20 rows");
    CHECK_ERROR(scratch.table(text), "Give --na-labels class or --na-labels skip");
    CHECK(samples_in(scratch.table(text, {.na_labels = "class"})) == 59);
    CHECK(scratch.table(text, {.na_labels = "skip"}).class_names == Strings{"EU", "ZA"});
  }
  CHECK(samples_in(scratch.table(with_label([](int i) { return Strings{"0", "1", "NA"}[i % 3]; }))) == 40);
  CHECK(samples_in(scratch.table(with_label([](int i) { return i < 2 ? "NA" : i < 30 ? "a" : "b"; }))) == 58);
}

CPU_TEST("data: a column of one number and empty cells is a feature") {
  const Scratch scratch;
  for (const char* none : {"", "NA"}) {
    const Dataset data = scratch.table(with_column([&](int i) { return i % 2 == 0 ? "1" : none; }));
    CHECK(values(argmax(data.train.x, 1)) == values(data.train.labels));
    CHECK(values(scratch.inputs("x\n1.0\n", data.recipe)) == Values{1, 0});
  }
}

CPU_TEST("data: words among many different numbers do not make them categories") {
  const Scratch scratch;
  const auto ages = [](const char* word, int every) {
    return with_column([=](int i) { return i % every == 0 ? word : std::to_string(20 + i % 17); });
  };
  for (const int every : {10, 2}) {
    const Dataset expected = scratch.table(ages("", every));
    CHECK(same_samples(scratch.table(ages("unknown", every)), expected));
    CHECK_ERROR(scratch.table(ages("refused", every)), "line 2, column \"x\": \"refused\" is not a number");
    CHECK(same_samples(scratch.table(ages("refused", every), {.missing = {"Refused"}}), expected));
    CHECK(same_samples(scratch.table(ages("-999", every), {.missing = {"-999"}}), expected));
  }
  CHECK(scratch.table(ages("X", 10), {.text = {"X"}}).train.x.size(1) == 18);
  CHECK_ERROR(scratch.table(ages("X", 10), {.text = {"z"}}), "has no column \"z\"");
}

CPU_TEST("data: rows of statistics and repeated headers are not samples") {
  const Scratch scratch;
  const auto group = [](const char* site, int first) {
    return lines(6, [&](int i) { return fmt::format("{},{},{},{}", site, first + i, 7 - i, i % 2); });
  };
  const std::string header = "site,x,y,label\n", north = group("North", 1), south = group("South", 11),
                    body = north + south;
  const Dataset expected = scratch.table(header + body);
  const Strings forms = {
      body + ",8.5,4.5,Average\n",
      "Mean,8.5,4.5,0.5\n" + body,
      body + "Total,102,54,6\nMedian:,8.5,4.5,0.5\n",
      body + "mean,8.5,4.5,0.5\nmin,1,2,0\nmax,16,7,1\nSource: our lab,,,\n",
      north + ",3.5,4.5,Average\n" + south + ",13.5,4.5,Average\n",
      north + "North Average,3.5,4.5,0.5\n" + south + "South Average,13.5,4.5,0.5\nGrand Average,8.5,4.5,0.5\n",
      north + header + south,
      north + "\ufeff\"Site\",X,Y,Label\n" + south};
  for (const std::string& rows : forms) {
    CAPTURE(rows);
    const Dataset data = scratch.table(header + rows);
    CHECK(data.class_names == Strings{"0", "1"});
    CHECK(same_samples(data, expected));
  }
  CHECK_ERROR(scratch.table(header + body + ",8.5,4.5,Moyenne\n"), "line 14 holds the means of the other rows");
  CHECK_ERROR(scratch.table(header + north + "site,y,x,label\n" + south), "line 8 repeats the header in another order");
  CHECK(scratch.inputs(header + north + header + south, expected.recipe).size(0) == 12);

  CHECK(samples_in(scratch.table(header + body + "Max,3,4,1\n")) == 13);
  CHECK(samples_in(scratch.table(with_label([](int i) { return Strings{"Good", "Poor", "Average"}[i % 3]; }))) == 60);
}

CPU_TEST("data: a file with no header") {
  const Scratch scratch;
  const auto rows = [](const char* pattern) {
    return lines(
        20, [&](int i) { return fmt::format(fmt::runtime(pattern), i, i * 7 % 11, i % 2 == 0 ? "small" : "large"); });
  };
  const auto read = [&](const std::string& text, const char* label, const char* header) {
    return read_dataset({.path = scratch.write("t.data", text), .label = label, .hints = {.header = header}});
  };
  const std::string body = rows("{0}.5,{2},{1}.25");
  for (const char* label : {"small", "large", "2"}) CHECK_ERROR(read(body, label, ""), "give --header no");
  const Dataset data = read(body, "2", "no");
  CHECK(same_samples(data, scratch.table("a,label,b\n" + body)));
  CHECK(same_samples(data, read(rows("{0},5;{2};{1},25"), "2", "no")));
  CHECK_ERROR(read(body, "4", "no"), "has no column \"4\"");

  CHECK(identical(scratch.inputs(rows("{0}.5,{1}.25"), data.recipe), scratch.inputs(body, data.recipe)));
  CHECK(scratch.inputs(body, data.recipe).size(0) == 20);
  CHECK_ERROR(scratch.inputs("1,2,3,4\n", data.recipe), "line 1 has 4 cells, but needs the 3 of the training file");

  // pandas names columns by numbers, and years can be names too.
  CHECK_ERROR(read("0,1,2\n" + body, "1", ""), "Otherwise give --header yes");
  CHECK(same_samples(data, read("0,1,2\n" + body, "1", "yes")));
  CHECK(same_samples(data, read("2023,size,2024\n" + body, "size", "")));
}

CPU_TEST("data: numbers in different units are not read alike") {
  const Scratch scratch;
  const auto in = [](const Strings& forms) {
    return with_column([=](int i) { return fmt::format(fmt::runtime(forms[i % forms.size()]), i + 1); });
  };
  const Dataset percent = scratch.table(in({"{}%"})), dollars = scratch.table(in({"${}"})),
                plain = scratch.table(in({"{}"}));
  const Tensor expected = scratch.inputs("x\n22%\n0\n", percent.recipe);
  CHECK_ERROR(scratch.inputs("x\n22\n", percent.recipe),
              "line 2, column \"x\": \"22\" mixes percentages with plain numbers. Give --units");
  CHECK_ERROR(scratch.inputs("x\n22%\n", plain.recipe), "Give --units");
  CHECK(distance(scratch.inputs("x\n22\n0\n", percent.recipe, {.units = "ignore"}), expected) < 1e-6);
  CHECK(distance(scratch.inputs("x\n0.22\n0\n", percent.recipe, {.units = "fraction"}), expected) < 1e-6);
  CHECK(distance(scratch.inputs("x\n22%\n0\n", plain.recipe, {.units = "ignore"}), expected) < 1e-6);
  CHECK_ERROR(scratch.table(in({"{}", "{}%"})), "line 2, column \"x\": \"1\" mixes percentages");

  CHECK_ERROR(scratch.table(in({"${}", "€{}"})), "line 3, column \"x\": \"€2\" is in €, but the column is in $");
  CHECK_ERROR(scratch.inputs("x\n22 €\n", dollars.recipe, {.units = "fraction"}), "give --units ignore");
  CHECK(same_samples(scratch.table(in({"${}", "€{}"}), {.units = "ignore"}), plain));
  CHECK(same_samples(scratch.table(in({"{}", "${}"})), plain));
  CHECK(scratch.table(with_label([](int i) { return i % 2 == 0 ? "$5" : "€5"; })).class_names == Strings{"$5", "€5"});
}

CPU_TEST("data: an encoding that is not Unicode has to be named") {
  const Scratch scratch;
  const std::vector<Strings> words = {{"windows-1252", "b\xe4r", "bär"},
                                      {"windows-1251", "\xea\xee\xf2", "кот"},
                                      {"windows-1255", "\xe3\xe2", "דג"},
                                      {"shift_jis", "\x94\x4c", "猫"}};
  for (const Strings& word : words) {
    std::string text = with_label([&](int i) { return i == 1 || i == 59 ? word[1] : "a"; });
    text.pop_back();
    CHECK_ERROR(scratch.table(text), "line 3 is not UTF-8 text. Name the file's encoding with --encoding");
    CHECK(scratch.table(text, {.encoding = word[0]}).class_names == Strings{"a", word[2]});
  }
  const std::string marked = "\ufeff" + with_label([](int i) { return i % 2 == 0 ? "é" : "a"; });
  CHECK(scratch.table(marked, {.encoding = "windows-1252"}).class_names == Strings{"a", "é"});
  CHECK_ERROR(scratch.table("x", {.encoding = "klingon"}), "--encoding: got \"klingon\"");
}

CPU_TEST("data: a mark that may part decimals or thousands has to be named") {
  const Scratch scratch;
  const std::string recipe = R"({"version":2,"columns":[{"name":"x","mean":0,"deviation":2}]})";
  for (const char* text : {"x;y\n1.250;a\n", "x;y\n1,250;a\n", "x,y\n\"1,250\",a\n"}) {
    CHECK_ERROR(scratch.inputs(text, recipe), "is ambiguous: its mark may part decimals or thousands. Give --decimal");
  }
  CHECK(values(scratch.inputs("x;y\n1.250;a\n", recipe, {.decimal = "point"})) == Values{0.625});
  CHECK(values(scratch.inputs("x;y\n1.250;a\n", recipe, {.decimal = "comma"})) == Values{625});
  CHECK(values(scratch.inputs("x;y\n1.250;2,5\n", recipe)) == Values{625});
  CHECK(values(scratch.inputs("x;y\n1.25;a\n", recipe, {.decimal = "comma"})) == Values{0.625});
}
