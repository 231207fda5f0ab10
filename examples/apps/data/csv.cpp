#include "examples/apps/data/csv.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "examples/apps/data/csv_rows.hpp"
#include "examples/apps/data/file.hpp"
#include "examples/apps/data/limits.hpp"

namespace example {
namespace {

using std::int64_t;
using std::filesystem::path;

std::string read_bytes(const path& file_path) {
  File file(file_path);
  const int64_t size = file.bytes_left(kMaxCsvBytes);
  require_csv_size(file_path, size);
  std::string bytes(size, '\0');
  bytes.resize(file.read(bytes.data(), size));
  return bytes;
}

void require_sound(const path& file, const CsvRow& row) {
  if (!row.fault.empty()) refuse(file, fmt::format("line {}, {}", row.line, row.fault));
}

void check_names(const path& file, const CsvRow& header, const std::vector<std::string>& needed) {
  std::set<std::string> keys;
  std::vector<std::string> names, lacking;
  for (const std::string& name : header.cells) {
    keys.insert(name_key(name));
    names.push_back(quote(name));
  }
  for (const std::string& name : needed) {
    if (!keys.contains(name_key(name))) lacking.push_back(quote(name));
  }
  if (needed.empty() || !lacking.empty()) {
    const std::string cause =
        needed.empty() ? "needs --label with the name of the column of classes" : "has no column " + listed(lacking);
    refuse(file, fmt::format("{}. Its header, line {}, has {}", cause, header.line, listed(names)));
  }
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::string key = name_key(header.cells[i]);
    if (key.empty() || keys.erase(key) == 1) continue;
    refuse(file, fmt::format("line {}, column {}: an earlier column is also named {}. Rename one of them", header.line,
                             i + 1, names[i]));
  }
}

/// A row of another width is cut off, or has a separator in a cell. But some programs end each row, or only the
/// header, with empty cells.
void read_rows(CsvRows& rows, Table& table, Notes& notes) {
  std::vector<Column>& columns = table.columns;
  std::size_t named = columns.size();
  while (named > 0 && columns[named - 1].key.empty()) --named;
  std::size_t first_width = 0;
  for (CsvRow row; rows.next(row); table.lines.push_back(row.line)) {
    require_sound(table.path, row);
    const std::size_t width = row.cells.size();
    if (table.lines.empty()) first_width = width;
    const auto refuse_width = [&] {
      refuse(table.path,
             fmt::format("line {} has {}, but the header has {}{}", row.line, counted(std::ssize(row.cells), "cell"),
                         named, width > named ? ". A cell that holds the separator needs quotes" : ""));
    };
    if (width < named || width > std::max(columns.size(), first_width)) refuse_width();
    for (std::size_t i = 0; i < width; ++i) {
      if (i < named) columns[i].push_back(row.cells[i]);
      // pandas and R write the index of the rows as a first column with no name.
      if (row.cells[i].empty() || i == 0 || (i < named && !columns[i].key.empty())) continue;
      if (i >= columns.size()) refuse_width();
      refuse(table.path, fmt::format("line {}, column {}: {} stands in a column that has no name in the header",
                                     row.line, i + 1, quote(row.cells[i])));
    }
  }
  if (table.lines.empty()) refuse(table.path, "has no rows below its header");
  if (columns[0].key.empty()) notes.emplace_back("passed over the first column, which has no name");
  std::erase_if(columns, [](const Column& column) { return column.key.empty(); });
  std::sort(columns.begin(), columns.end(), [](const Column& a, const Column& b) { return a.key < b.key; });
}

}  // namespace

const Column* Table::find(std::string_view name) const {
  const std::string key = name_key(name);
  const auto found = std::partition_point(columns.begin(), columns.end(), [&](const Column& c) { return c.key < key; });
  return found != columns.end() && found->key == key ? &*found : nullptr;
}

void Table::keep_rows(const std::vector<std::size_t>& rows) {
  for (Column& column : columns) {
    Column kept(column.name);
    for (const std::size_t row : rows) kept.push_back(column[row]);
    column = std::move(kept);
  }
  for (std::size_t i = 0; i < rows.size(); ++i) lines[i] = lines[rows[i]];
  lines.resize(rows.size());
}

void Table::refuse_cell(const Column& column, std::size_t row, std::string_view cause) const {
  refuse(path, fmt::format("line {}, column {}: {} {}", lines[row], quote(column.name), quote(column[row]), cause));
}

Table read_csv(const path& file, const std::vector<std::string>& needed, Notes& notes) {
  std::string text = read_bytes(file);
  const Dialect dialect = Dialect::guess(file, text, needed, notes);
  if (dialect.header_line == 0) {
    CsvRow row;
    if (CsvRows(text, ',').next(row)) require_sound(file, row);
    refuse(file, "is empty");
  }

  CsvRows rows(text, dialect.separator);
  CsvRow header;
  int64_t above = 0;
  while (rows.next(header) && header.line < dialect.header_line) ++above;
  require_sound(file, header);
  check_names(file, header, needed);
  if (above > 0) {
    notes.push_back(fmt::format("passed over {} above the header, line {}", counted(above, "row"), header.line));
  }
  Table table{file, dialect};
  for (const std::string& name : header.cells) table.columns.emplace_back(name);
  read_rows(rows, table, notes);
  for (const std::string& name : needed) {
    if (table.find(name) == nullptr) refuse(file, fmt::format("has no column {}", quote(name)));
  }
  return table;
}

}  // namespace example
