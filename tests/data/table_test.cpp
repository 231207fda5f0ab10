// From the cells of a table to its classes, its split and its features.
#include "examples/apps/data/readers.hpp"
#include "tests/data/scratch.hpp"

using namespace data_test;

CPU_TEST("data: the split is stratified, seeded, and leaves the library's random numbers alone") {
  const Scratch scratch;
  const auto row = [](int i) { return fmt::format("{},{}", i, i < 50 ? "a" : i < 60 ? "b" : i < 62 ? "c" : "d"); };
  const std::string text = "x,label\n" + lines(63, row);
  const Tensor state = rng_state(Device::cpu());
  const Dataset data = scratch.table(text);
  CHECK(identical(state, rng_state(Device::cpu())));
  const auto sizes = [](const Samples& part) { return values(sum(eq(part.labels.reshape({-1, 1}), arange(4)), 0)); };
  CHECK(sizes(data.train) == Values{40, 8, 1, 1});
  CHECK(sizes(data.test) == Values{10, 2, 1, 0});
  CHECK_NOTE(data, "classes with one sample are not tested: \"d\"");
  CHECK(identical(scratch.table(text).test.x, data.test.x));
  CHECK_FALSE(identical(scratch.table(text, {}, 1).test.x, data.test.x));

  // A resumed run needs the same split, from any build.
  Dataset two{.class_names = {"a", "b"}};
  const Split split = split_by_class("", {0, 0, 0, 0, 0, 1, 1, 1, 1, 1}, 5489, two);
  CHECK(split.order == std::vector<std::size_t>{0, 1, 2, 3, 6, 7, 8, 9, 4, 5});
}

CPU_TEST("data: features are standardised and filled in from the training rows alone") {
  const Scratch scratch;
  const Strings gaps = {"", "NA", "NaN", "null", "?", "n/a", "-"};
  const auto row = [&](int i) {
    return fmt::format("{},{}", i < 7 ? gaps[i] : std::to_string(1'000'000'000 + i * i), i % 2);
  };
  const Dataset data = scratch.table("x,label\n" + lines(40, row));
  CHECK_NOTE(data, "filled in missing numbers with the mean of the training rows: \"x\" (7)");
  const Tensor x = data.train.x.to(DType::f64);
  CHECK(distance(mean(x), Values{0}) < 1e-6);
  CHECK(distance(sum(x * x) / sum(ne(x, 0)), Values{1}) < 1e-6);
  CHECK(sum(eq(cat({data.train.x, data.test.x}, 0), 0)).item<int>() == 7);
  CHECK(distance(mean(cat({data.train.x, data.test.x}, 0)), Values{0}) > 1e-3);
}

CPU_TEST("data: IDs, free text and constants are passed over, and named") {
  const Scratch scratch;
  const auto row = [](int i) {
    const std::string children = i % 4 == 3 ? "3+" : std::to_string(i % 4);
    return fmt::format("{0},{0},{1},{2},{1},note {0},0.1,,{3},{4}", i, i * 97, i % 5, children, i % 2);
  };
  const Dataset data =
      scratch.table(",PassengerId,order_id,shop_id,lipid,remark,constant,blank,children,label\n" + lines(60, row));
  CHECK(data.train.x.size(1) == 4 + 1 + 1);  // children, lipid and shop_id
  CHECK_NOTE(data, "passed over the first column, which has no name");
  CHECK_NOTE(data, "IDs or free text: \"order_id\", \"PassengerId\", \"remark\"");
  CHECK_NOTE(data, "do not vary in training: \"blank\", \"constant\"");
  CHECK_NOTE(data, "read as text, though they have some numbers: \"children\" (line 5 has \"3+\")");
  CHECK_ERROR(scratch.table("id,label\n1,a\n2,b\n3,a\n"), "has no column to learn from");

  const auto measured = [](int i) { return i % 4 == 3 ? "low,a" : fmt::format("{}.5,b", i); };
  CHECK_ERROR(scratch.table("x,label\n" + lines(40, measured)), "line 5, column \"x\": \"low\" is not a number");
  const auto town = [](int i) { return fmt::format("t{},{}", i % 300, i % 2); };
  const Dataset towns = scratch.table("town,label\n" + lines(1500, town));
  CHECK(towns.train.x.size(1) == 256);
  CHECK_NOTE(towns, "rare or unseen in training");
}

CPU_TEST("data: labels") {
  const Scratch scratch;
  const auto with_labels = [&](const Strings& labels, const Hints& hints = {}) {
    const int count = static_cast<int>(labels.size());
    const auto row = [&](int i) { return fmt::format("{};{}", i, labels[i % count]); };
    return scratch.table("x;label\n" + lines(4 * count, row), hints);
  };
  CHECK(with_labels({"10", "1", "1.0", "-0", "0", "2e0"}).class_names == Strings{"0", "1", "2", "10"});
  CHECK(with_labels({"0,5", "007", "10%"}).class_names == Strings{"10%", "0.5", "007"});
  CHECK(with_labels({"9007199254740993", "9007199254740992"}).class_names.size() == 2);
  CHECK(with_labels({"a", "A", "None", "1.0", "1"}).class_names == Strings{"1.0", "A", "a", "None"});
  const Dataset merged = with_labels({"dog", "Cat", "cat ", "", "NA"}, {.letter_case = "ignore", .na_labels = "skip"});
  CHECK(merged.class_names == Strings{"Cat", "dog"});
  CHECK(sum(merged.train.labels).item<int>() == 3);
  CHECK_NOTE(merged, "read the label \"cat\" on line 4 as \"Cat\"");
  CHECK_NOTE(merged, "passed over 8 rows with no label; the first is line 5");

  const Dataset versions = with_labels({"3.10", "3.1", "3.9", "3.100", "4.0", "4.00"});
  CHECK(versions.class_names == Strings{"3.1", "3.10", "3.100", "3.9", "4"});
  CHECK(sum(eq(cat({versions.train.labels, versions.test.labels}, 0), 1)).item<int>() == 4);
  CHECK_NOTE(versions, R"(the labels "3.1" and "3.10", "3.10" and "3.100" are different classes)");
  CHECK_NOTE(versions, R"("4.00" on line 7 as "4")");
  CHECK(with_labels({"3,10", "3,9"}).class_names == Strings{"3,10", "3.9"});

  Strings prices;
  for (int i = 0; i < 30; ++i) prices.push_back(fmt::format("{}.5", i));
  CHECK_ERROR(with_labels(prices), "has 30 different values in the 120 rows of column \"label\"");
  CHECK_ERROR(scratch.table("x,label\n" + lines(30, [](int i) { return fmt::format("{0},n{0}", i); })), "IDs or free");
  CHECK_ERROR(with_labels({"a"}), "has 1 class, \"a\", but needs from 2");
  CHECK_ERROR(with_labels({""}), "has no label in column");
  CHECK_ERROR(scratch.table("x,label\n1,a\n2,b\n"), "has one sample of each class");
}

CPU_TEST("data: a row of totals is not a sample") {
  const Scratch scratch;
  const auto group = [](const char* site, int first) {
    return lines(6, [&](int i) { return fmt::format("{};{},5;{};{}", site, first + i, 7 - i, 1 + i % 2); });
  };
  const std::string header = "site;x;y;label\n", north = group("North", 1), south = group("South", 11);
  const std::string body = north + south;
  const Dataset expected = scratch.table(header + body);
  for (const std::string& rows :
       {body + "Total;108;54;18\n", body + "TOTAL:;108,04;4,5;1\n", "Sum;108;54;18\n" + body,
        body + "Total;108;54;18\nSource: our lab;;;\n", body + ";Total;54;18\n",
        fmt::format("{}North Total;24;27;9\n{}South Total;84;27;9\nGrand Total;108;54;18\n", north, south),
        fmt::format("{};24;27;Subtotal\n{};84;27;Subtotal\n", north, south)}) {
    CAPTURE(rows);
    const Dataset data = scratch.table(header + rows);
    CHECK(data.class_names == Strings{"1", "2"});
    CHECK(identical({data.train.x, data.test.x}, {expected.train.x, expected.test.x}));
    CHECK_NOTE(data, "of totals or statistics; the first is line");
  }
  CHECK_ERROR(scratch.table(header + body + "Gesamt;108;54;18\n"), "line 14 holds the sums of the other rows");
  CHECK_ERROR(scratch.table(header + ";108;54;18\n" + body), "line 2 holds the sums of the other rows");

  const auto size = [](const Dataset& data) { return data.train.size() + data.test.size(); };
  const Dataset company = scratch.table(header + body + "Total;3;4;1\n");
  CHECK(size(company) == 13);
  CHECK_NOTE(company, "line 14 has \"Total\" but no sums, so it is a sample");
  CHECK(size(scratch.table(header + north + "total;24;27;1\n" + south + "total;3;4;2\n")) == 14);
}

CPU_TEST("data: new rows are encoded as the training rows were") {
  const Scratch scratch;
  const auto rows = [](const char* pattern) {
    const Strings shades = {"red", "blue", ""};
    return lines(30, [&](int i) { return fmt::format(fmt::runtime(pattern), i, shades[i % 3], i % 2); });
  };
  const Dataset data = scratch.table("x,shade,label\n" + rows("{}.25,{},{}"));
  CHECK_NOTE(data, "read empty cells of text as a value of their own: \"shade\" (10)");
  const auto predict = [&](const std::string& text) {
    return read_inputs(scratch.write("new.csv", text), data.recipe);
  };

  // x is the last feature, and tells where in the file each sample was.
  const Inputs same = predict("Shade;extra;X\n" + rows("{1};?;{0},25"));
  const Tensor all = cat({data.train.x, data.test.x}, 0);
  const Tensor places = sum(all.slice(1, 3, 4) > all.slice(1, 3, 4).transpose(0, 1), 1);
  CHECK(identical(index_select(same.samples.x, 0, places), all));
  CHECK_FALSE(same.samples.labels.defined());

  const Inputs odd = predict("label,x,shade\n\n,0.25,RED\nnew,,green\n,1e50,red\n");
  CHECK(odd.source == "line");
  CHECK(odd.names == Strings{"3", "4", "5"});
  CHECK(identical(odd.samples.x.slice(0, 0, 1), same.samples.x.slice(0, 0, 1)));
  CHECK(values(odd.samples.x.slice(0, 1, 2)) == Values{0, 0, 0, 0});
  CHECK(max(odd.samples.x).item<double>() == 1000);
  CHECK_NOTE(odd, "unseen in training, and so sets no feature: \"shade\" (1)");
  CHECK_NOTE(odd, "limited numbers to 1000 deviations from the training mean: \"x\" (1)");
  CHECK_ERROR(predict("x,label\n1,0\n"), "has no column \"shade\"");
  CHECK_ERROR(predict("x,shade\nlow,red\n"), "line 2, column \"x\": \"low\" is not a number");
  CHECK_ERROR(read_inputs(scratch.write("a.png", ""), data.recipe), "trained on a table");
}

CPU_TEST("data: a stored recipe keeps its meaning, and a damaged one is refused") {
  const Scratch scratch;
  const fs::path file = scratch.write("new.csv", "a,b\n7,y\n");
  const auto columns = [](const std::string& list) { return R"({"version":1,"columns":[)" + list + "]}"; };
  const auto images = [](const std::string& fields) { return R"({"version":1,"images":{)" + fields + "}}"; };
  const std::string a = R"({"name":"a","mean":1,"deviation":2})";
  CHECK(values(read_inputs(file, columns(R"({"name":"b","values":["x","y"]},)" + a)).samples.x) == Values{0, 1, 3});
  CHECK(values(read_inputs(scratch.write("one.csv", "A\n1,5\n"), columns(a)).samples.x) == Values{0.25});

  CHECK_ERROR(read_inputs(file, R"({"version":3})"), "has version 3, but this program reads up to 2");
  CHECK_ERROR(read_inputs(file, images(R"("channels":1,"height":50000,"width":50000)")), "cannot be resized");
  for (const std::string& recipe :
       {std::string(), std::string(100'000, '[') + std::string(100'000, ']'), columns(""), columns("1"),
        columns(R"({"name":1})"), columns(R"({"name":"b","values":[]})"), columns(R"({"name":"b","values":[1]})"),
        columns(R"({"name":"a","mean":0,"deviation":0})"), columns(R"({"name":"a","mean":1e999,"deviation":1})"),
        images(R"("channels":2,"height":1,"width":1)"), images(R"("channels":1,"height":-1,"width":1)"),
        images(R"("channels":1,"height":1,"width":1,"bits":7)"), columns(a + R"(],"cells":2,"label_cell":3,"more":[)"),
        images(R"("channels":1,"height":1e300,"width":1)"),
        images(R"("channels":1,"height":4294967296,"width":4294967296)")}) {
    CHECK_ERROR(read_inputs(file, recipe), "recipe for data is damaged");
  }
}
