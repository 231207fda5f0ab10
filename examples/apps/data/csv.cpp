#include "examples/apps/data/csv.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "examples/apps/data/csv_rows.hpp"
#include "examples/apps/data/file.hpp"
#include "examples/apps/data/limits.hpp"
#include "examples/apps/data/number.hpp"

namespace example {
namespace {

using std::int64_t;
using std::filesystem::path;

constexpr int kRowsSearchedForHeader = 100;

std::string read_text(const path& file_path, Notes& notes) {
  const auto require_size = [&](int64_t size) {
    if (size > kMaxCsvBytes) refuse(file_path, fmt::format("has more than {} GiB of text", kMaxCsvBytes >> 30));
    return size;
  };
  File file(file_path);
  std::string text(require_size(file.bytes_left(kMaxCsvBytes)), '\0');
  text.resize(file.read(text.data(), std::ssize(text)));
  const auto convert = [&](const char* encoding, std::string_view cause) {
    std::optional<std::string> converted = to_utf8(text, encoding);
    if (!converted) refuse(file_path, cause);
    require_size(std::ssize(*converted));
    text = std::move(*converted);
  };

  if (text.starts_with("PK\3\4") || text.starts_with("\xd0\xcf\x11\xe0")) {
    refuse(file_path, "is a workbook or a zip file, but needs to be CSV. Save the sheet as CSV");
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) convert("UTF-16", "is not valid UTF-16");
  const auto line_of = [&](std::size_t byte) { return last_line(std::string_view(text).substr(0, byte)); };
  if (const std::size_t zero = text.find('\0'); zero != std::string::npos) {
    refuse(file_path, fmt::format("line {} has a zero byte, but needs text. Save it as CSV in UTF-8", line_of(zero)));
  }
  constexpr std::string_view kByteOrderMark = "\ufeff";
  if (const std::size_t valid = utf8_length(text); valid < text.size()) {
    const std::string cause = fmt::format("line {} is not UTF-8", line_of(valid));
    if (text.starts_with(kByteOrderMark)) refuse(file_path, cause + ", but the file's byte order mark says so");
    convert("WINDOWS-1252", cause + ", and the file is not Windows-1252. Save it as UTF-8");
    notes.push_back(cause + ", so the file is read as Windows-1252");
  }
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

struct Header {
  char separator = ',';
  CsvRow row;
  int64_t matches = 0;  // with the names that are needed
};

/// Of the first rows, the first with most of the needed names. A title is known by filling few cells.
Header find_header(std::string_view text, char separator, const std::set<std::string>& keys) {
  CsvRows rows(text, separator);
  CsvRow row;
  int64_t fullest = 0;
  for (int i = 0; i < kRowsSearchedForHeader && rows.next(row); ++i) fullest = std::max(fullest, row.filled());

  Header best{separator};
  rows = CsvRows(text, separator);
  for (int i = 0; i < kRowsSearchedForHeader && rows.next(row); ++i) {
    if (2 * row.filled() <= fullest && std::ssize(keys) * 2 <= fullest) continue;
    int64_t matches = 0, numbers = 0;
    for (const std::string& cell : row.cells) {
      matches += keys.contains(name_key(cell)) ? 1 : 0;
      numbers += parse_number(cell, '.') || parse_number(cell, ',') ? 1 : 0;
    }
    if (best.row.cells.empty() || matches > best.matches) best = {separator, row, matches};
    if (best.matches == std::ssize(keys) || 2 * numbers > fullest) break;  // no header stands below the data
  }
  return best;
}

Header find_header(std::string_view text, const std::vector<std::string>& needed) {
  std::set<std::string> keys;
  for (const std::string& name : needed) keys.insert(name_key(name));
  // Excel's first line "sep=;" names the separator.
  const bool declared = text.starts_with("sep=") && text.find_first_of("\r\n") == 5 && std::ispunct(text[4] & 0xff);
  Header best;
  for (const char separator : declared ? text.substr(4, 1) : ",;\t|") {
    Header header = find_header(text, separator, keys);
    if (std::pair(header.matches, header.row.filled()) > std::pair(best.matches, best.row.filled())) best = header;
  }
  return best;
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
  const std::string text = read_text(file, notes);
  const Header header = find_header(text, needed);
  if (header.row.cells.empty()) {
    CsvRow row;
    if (CsvRows(text, ',').next(row)) require_sound(file, row);
    refuse(file, "is empty");
  }
  require_sound(file, header.row);
  check_names(file, header.row, needed);

  CsvRows rows(text, header.separator);
  int64_t above = 0;
  for (CsvRow row; rows.next(row) && row.line < header.row.line;) ++above;
  if (above > 0) {
    notes.push_back(fmt::format("passed over {} above the header, line {}", counted(above, "row"), header.row.line));
  }
  Table table{file, header.separator};
  for (const std::string& name : header.row.cells) table.columns.emplace_back(name);
  read_rows(rows, table, notes);
  for (const std::string& name : needed) {
    if (table.find(name) == nullptr) refuse(file, fmt::format("has no column {}", quote(name)));
  }
  return table;
}

}  // namespace example
