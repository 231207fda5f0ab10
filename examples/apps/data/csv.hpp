// A CSV file as named columns of text, however it was saved. docs/apps/data.md states the rules.
#pragma once

#include <functional>

#include "examples/apps/data/readers.hpp"

namespace example {

using Rows = std::vector<std::size_t>;

/// Keeps its cells in one string, at four more bytes for each.
class Column {
 public:
  explicit Column(std::string header) : name(std::move(header)), key(name_key(name)) {}

  std::size_t size() const { return starts_.size() - 1; }
  std::string_view operator[](std::size_t row) const {
    return std::string_view(text_).substr(starts_[row], starts_[row + 1] - starts_[row]);
  }
  std::size_t count(std::string_view cell) const {
    std::size_t found = 0;
    for (std::size_t row = 0; row < size(); ++row) found += (*this)[row] == cell ? 1 : 0;
    return found;
  }
  void push_back(std::string_view cell) {
    text_ += cell;
    starts_.push_back(static_cast<std::uint32_t>(text_.size()));
  }

  std::string name, key;

 private:
  std::string text_;
  std::vector<std::uint32_t> starts_ = {0};
};

struct Table {
  std::filesystem::path path;
  Hints hints;
  std::int64_t version;  // of the recipe whose rules apply
  char separator = ',';
  std::vector<Column> columns;      // by key. With no header, they are named 1, 2 and so on.
  std::vector<std::int64_t> lines;  // of each row

  /// Refuses the file if it has no such column. Letter case and spaces do not matter.
  const Column& at(std::string_view name) const;
  Rows rows_where(const std::function<bool(std::size_t row)>& test) const;
  /// All the others, in order. `left_out` needs to be in order too.
  Rows rows_without(const Rows& left_out) const;
  void drop_rows(const Rows& rows);
  template <class... Args>
  [[noreturn]] void refuse_cell(const Column& column, std::size_t row, fmt::format_string<Args...> cause,
                                Args&&... args) const {
    refuse(path, "line {}, column {}: {} {}", lines[row], quote(column.name), quote(column[row]),
           fmt::format(cause, std::forward<Args>(args)...));
  }
};

/// The header is the row that has the `needed` names. The table has at least one row. For a new run, `recipe` is empty.
Table read_csv(const std::filesystem::path& path, const std::vector<std::string>& needed, const Hints& hints,
               const Recipe& recipe, Notes& notes);

inline constexpr const char* kNoHeaderAdvice =
    "If the file has no header, give --header no, and the number of the label's column as --label";

}  // namespace example
