// A CSV file as named columns of text, however it was saved.
#pragma once

#include "examples/apps/data/csv_dialect.hpp"
#include "examples/apps/data/text.hpp"

namespace example {

/// Keeps its cells in one string, at four more bytes for each.
class Column {
 public:
  explicit Column(std::string header) : name(std::move(header)), key(name_key(name)) {}

  std::size_t size() const { return starts_.size() - 1; }
  std::string_view operator[](std::size_t row) const {
    return std::string_view(text_).substr(starts_[row], starts_[row + 1] - starts_[row]);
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
  Dialect dialect;
  std::vector<Column> columns;      // by key
  std::vector<std::int64_t> lines;  // of each row

  /// Null if there is none. Letter case and spaces do not matter.
  const Column* find(std::string_view name) const;
  void keep_rows(const std::vector<std::size_t>& rows);
  [[noreturn]] void refuse_cell(const Column& column, std::size_t row, std::string_view cause) const;
};

/// The header is the row that has the `needed` names. The table has those columns, and at least one row.
Table read_csv(const std::filesystem::path& path, const std::vector<std::string>& needed, Notes& notes);

}  // namespace example
