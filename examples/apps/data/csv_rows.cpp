#include "examples/apps/data/csv_rows.hpp"

#include "examples/apps/data/limits.hpp"
#include "examples/apps/data/text.hpp"

namespace example {
namespace {

std::string_view trim(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\u00a0";
  const auto blank = [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; };
  while (!text.empty() && (blank(text.front()) || text.starts_with(kNoBreakSpace))) {
    text.remove_prefix(blank(text.front()) ? 1 : kNoBreakSpace.size());
  }
  while (!text.empty() && (blank(text.back()) || text.ends_with(kNoBreakSpace))) {
    text.remove_suffix(blank(text.back()) ? 1 : kNoBreakSpace.size());
  }
  return text;
}

/// Marks the cell that is being read. The first fault stays.
void fault(CsvRow& row, std::string_view cause) {
  if (row.fault.empty()) row.fault = fmt::format("column {}: {}", row.cells.size() + 1, cause);
}

}  // namespace

std::int64_t last_line(std::string_view text) {
  std::int64_t line = 1;
  char before = 0;
  for (const char c : text) {
    if (c == '\r' || (c == '\n' && before != '\r')) ++line;
    before = c;
  }
  return line;
}

std::string_view CsvRows::take_until_cell_end() {
  std::size_t size = 0;
  while (size < text_.size() && text_[size] != separator_ && text_[size] != '\n' && text_[size] != '\r') ++size;
  const std::string_view taken = text_.substr(0, size);
  text_.remove_prefix(size);
  return trim(taken);
}

std::string CsvRows::take_cell(CsvRow& row) {
  while (text_.starts_with(' ')) text_.remove_prefix(1);
  if (!text_.starts_with('"')) return std::string(take_until_cell_end());
  std::string cell;
  while (text_.starts_with('"')) {
    const std::size_t close = text_.find('"', 1);
    if (close == std::string_view::npos) {
      fault(row, "a quote opens here and is never closed");
      return std::string(take_until_cell_end());
    }
    cell += text_.substr(1, close - 1);
    text_.remove_prefix(close + 1);
    if (text_.starts_with('"')) cell += '"';
  }
  line_ += last_line(cell) - 1;
  if (!take_until_cell_end().empty()) fault(row, "text follows the closing quote. Write a quote in a cell as \"\"");
  return std::string(trim(cell));
}

bool CsvRows::next(CsvRow& row) {
  while (!text_.empty()) {
    row.cells.clear();
    row.fault.clear();
    row.line = line_;
    if (text_.starts_with(kByteOrderMark)) text_.remove_prefix(kByteOrderMark.size());  // of a file that was appended
    for (bool more = true; more;) {
      std::string cell = take_cell(row);
      if (std::ssize(row.cells) == kMaxColumns) {
        fault(row, fmt::format("a row may have at most {} cells", kMaxColumns));
        text_ = {};
        return true;
      }
      row.cells.push_back(std::move(cell));
      more = text_.starts_with(separator_);
      if (!text_.empty()) text_.remove_prefix(text_.starts_with("\r\n") ? 2 : 1);
    }
    ++line_;
    if (row.filled() > 0 || !row.fault.empty()) return true;
  }
  return false;
}

}  // namespace example
