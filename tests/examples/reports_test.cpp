#include "examples/apps/trainer/reports.hpp"

#include <numeric>

#include "examples/apps/trainer/escape.hpp"
#include "tests/support/test.hpp"

using namespace example;

namespace {

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

}  // namespace

CPU_TEST("reports: users' text stays text") {
  CHECK(printable_lines("né 猫 🙂") == "né 猫 🙂");
  CHECK(printable_lines("a\tb\n\033[0m\x7f") == "a\tb\n\\x1b[0m\\x7f");
  // A C1 control, an overlong form, a surrogate, a code past Unicode,  and a character that is cut off.
  for (const std::string bytes : {"\xc2\x9b", "\xc0\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe7\x8c"}) {
    CHECK(printable_lines(bytes).size() == 4 * bytes.size());
  }
  CHECK(xml_text("<a>&\x01\uffff") == "&#60;a&#62;&#38;\\x01\ufffd");

  for (const std::string same : {"cat", "", "-1", "+1", "-0.5", "a=b", "a\u200cb", "猫"}) CHECK(csv_cell(same) == same);
  for (const std::string formula : {"=1+1", "@SUM(A1)", "-1+A1", "+A1", " =A1"})
    CHECK(csv_cell(formula) == "'" + formula);
  CHECK(csv_cell("say \"a\",\nb") == "\"say \"\"a\"\",\nb\"");
  CHECK(csv_cell("a;=A1") == "\"a;=A1\"");
}

CPU_TEST("reports: the confusion matrix counts by the true class, and then the predicted") {
  const Confusion confusion({0, 0, 0, 1}, {0, 1, 1, 1}, {"<cat>", "=dog" + std::string(500, 'g'), "unseen"});
  CHECK(confusion.csv().starts_with("true,predicted,count\n<cat>,<cat>,1\n<cat>,'=dog"));
  CHECK(occurrences(confusion.csv(), "g,2\n") == 1);
  const std::string svg = confusion.svg();
  CHECK(occurrences(svg, "<cat>") == 0);
  CHECK(occurrences(svg, ">&#60;cat&#62;</text>") == 2);
  CHECK(occurrences(svg, "g…g") == 2);
  CHECK(occurrences(svg, ">2</text>") == 1);
}

CPU_TEST("reports: of 500 classes, the matrix shows those that are confused") {
  std::vector<int> labels(500);
  std::iota(labels.begin(), labels.end(), 0);
  std::vector<std::string> names(labels.size());
  for (const int label : labels) names[label] = fmt::format("class {}", label);
  std::vector<int> predicted = labels;
  predicted[499] = 321;
  const Confusion confusion(labels, predicted, names);
  CHECK(occurrences(confusion.csv(), "\n") == 501);
  const std::string svg = confusion.svg();
  CHECK(occurrences(svg, "<title>") == 40);
  for (const char* name : {"<title>class 499<", "<title>class 321<"}) CHECK(occurrences(svg, name) == 1);
}

CPU_TEST("reports: the curves are finite and small for any history") {
  CHECK(metrics_csv({{0.5, 12345678, 2, 1.5, 0.25}}, "test") ==
        "epoch,step,train_loss,test_loss,test_accuracy\n0.5,12345678,2,1.5,0.25\n");
  std::vector<Metrics> long_run;
  for (int epoch = 1; epoch <= 20000; ++epoch) long_run.push_back({1.0 * epoch, 1.0 * epoch, 1.0 / epoch, 1, 1});
  for (const std::vector<Metrics>& history :
       {long_run, {{1, 1, 0, 0, 1}}, {{1e-5, 1, 5, 5, 0}}, {{1, 1, 3e38, 1e-30, 0.5}, {2, 2, 1, 1, 0.5}}}) {
    const std::string svg = curves_svg(history, "test");
    CHECK(occurrences(svg, "<polyline") == 3);
    CHECK(occurrences(svg, "nan") + occurrences(svg, "inf") == 0);
    CHECK(svg.size() < 50000);
  }
}
