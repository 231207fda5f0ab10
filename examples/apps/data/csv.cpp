#include "examples/apps/data/csv.hpp"

#include <algorithm>
#include <set>

#include "examples/apps/data/csv_rows.hpp"
#include "examples/apps/data/number.hpp"

namespace example {
namespace {

using std::int64_t;
using std::filesystem::path;
using Keys = std::set<std::string>;

constexpr int kRowsSearchedForHeader = 100;

/// As UTF-8. A byte order mark overrules `encoding`.
std::string read_text(const path& source, std::string encoding) {
  const auto require_size = [&](int64_t bytes) {
    if (bytes > kMaxCsvBytes) refuse(source, "has more than {} GiB of text", kMaxCsvBytes >> 30);
    return bytes;
  };
  File file(source);
  std::string bytes(require_size(file.bytes_left(kMaxCsvBytes)), '\0'), text;
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)));
  if (bytes.starts_with("PK\3\4") || bytes.starts_with("\xd0\xcf\x11\xe0")) {
    refuse(source, "is a workbook or a zip file, but needs to be CSV. Save the sheet as CSV");
  }
  const char* marked = marked_encoding(bytes);
  if (marked != nullptr) encoding = marked;
  const bool decoded = to_utf8(bytes, encoding, text);
  require_size(std::ssize(text));
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  const std::size_t sound = std::min(utf8_length(text), text.find('\0'));
  if (decoded && sound == text.size()) return text;
  refuse(source, "line {} {} {} text. {}", last_line(std::string_view(text).substr(0, sound)),
         sound < text.size() && text[sound] == 0 ? "has a zero byte, which is not" : "is not", printable(encoding),
         marked != nullptr ? "The file's byte order mark names that encoding, so save it again"
                           : "Name the file's encoding with --encoding, such as windows-1252 or UTF-16LE");
}

Keys keys_of(const std::vector<std::string>& names) {
  Keys keys;
  for (const std::string& name : names) keys.insert(name_key(name));
  keys.erase("");
  return keys;
}

struct Header {
  char separator = ',';
  CsvRow row;
  int64_t score = 0;  // how many of the needed names it has
};

/// Of the first rows, the first with most of the needed names. A title is known by filling few cells.
Header find_header(std::string_view text, char separator, const Keys& keys) {
  CsvRows rows(text, separator);
  CsvRow row;
  int64_t fullest = 0;
  for (int i = 0; i < kRowsSearchedForHeader && rows.next(row); ++i) fullest = std::max(fullest, row.filled());

  Header best{separator};
  rows = CsvRows(text, separator);
  for (int i = 0; i < kRowsSearchedForHeader && rows.next(row); ++i) {
    if (2 * row.filled() <= fullest && std::ssize(keys) * 2 <= fullest) continue;
    const auto score =
        std::ranges::count_if(row.cells, [&](const auto& cell) { return keys.contains(name_key(cell)); });
    if (best.row.cells.empty() || score > best.score) best = {separator, row, score};
    // No header stands below the data.
    if (best.score == std::ssize(keys) || 2 * std::ranges::count_if(row.cells, is_number) > fullest) break;
  }
  return best;
}

/// New data may lack the label. Its other columns then keep the numbers that they had in training.
void number_columns(const path& file, CsvRow& header, const Recipe& recipe) {
  const int64_t cells = std::ssize(header.cells);
  if (recipe.cells > 0 && cells != recipe.cells && cells != recipe.cells - 1) {
    refuse(file, "line {} has {}, but needs the {} of the training file, with or without the label", header.line,
           counted(cells, "cell"), recipe.cells);
  }
  for (int64_t i = 1; i <= cells; ++i) {
    header.cells[i - 1] = std::to_string(cells < recipe.cells && i >= recipe.label_cell ? i + 1 : i);
  }
}

void require_sound(const path& file, const CsvRow& row) {
  if (!row.fault.empty()) refuse(file, "line {}, {}", row.line, row.fault);
}

void check_names(const Table& table, const CsvRow& header, const std::vector<std::string>& needed) {
  Keys keys = keys_of(header.cells);
  std::vector<std::string> names, lacking;
  for (const std::string& name : header.cells) names.push_back(quote(name));
  for (const std::string& name : needed) {
    if (!keys.contains(name_key(name))) lacking.push_back(quote(name));
  }
  const std::string advice = table.hints.header.empty() ? fmt::format(". {}", kNoHeaderAdvice) : "";
  if (needed.empty() || !lacking.empty()) {
    const std::string cause =
        needed.empty() ? "needs --label with the name of the column of classes" : "has no column " + listed(lacking);
    refuse(table.path, "{}. Line {} has the columns {}{}", cause, header.line, listed(names), advice);
  }
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (table.columns[i].key.empty() || keys.erase(table.columns[i].key) == 1) continue;
    refuse(table.path, "line {}, column {}: an earlier column is also named {}. Rename one of them{}", header.line,
           i + 1, names[i], advice);
  }
}

/// Files that were joined have a header each.
bool repeats_header(const Table& table, const Keys& keys, const CsvRow& row) {
  if (table.version == 1 || table.hints.header == "no" || keys.size() < 2 || row.cells.size() < 2) return false;
  if (!keys.contains(name_key(row.cells[1])) || keys_of(row.cells) != keys) return false;
  const auto is_same = [](const std::string& cell, const Column& column) { return name_key(cell) == column.key; };
  const auto [cell, column] = std::ranges::mismatch(row.cells, table.columns, is_same);
  if (cell == row.cells.end() || column == table.columns.end()) return true;
  refuse(table.path, "line {} repeats the header in another order. Give all rows one order", row.line);
}

/// A row of another width is cut off, or has a separator in a cell. But some programs end each row, or only the
/// header, with empty cells.
void read_rows(CsvRows& rows, const Keys& keys, Table& table, Notes& notes) {
  std::vector<Column>& columns = table.columns;
  std::size_t named = columns.size(), first_width = 0;
  while (named > 0 && columns[named - 1].key.empty()) --named;
  std::vector<std::string> repeats;
  for (CsvRow row; rows.next(row);) {
    require_sound(table.path, row);
    if (repeats_header(table, keys, row)) {
      repeats.push_back(std::to_string(row.line));
      continue;
    }
    const std::size_t width = row.cells.size();
    if (table.lines.empty()) first_width = width;
    const auto refuse_width = [&] {
      refuse(table.path, "line {} has {}, but the table has {}{}", row.line, counted(std::ssize(row.cells), "cell"),
             named, width > named ? ". A cell that holds the separator needs quotes" : "");
    };
    if (width < named || width > std::max(columns.size(), first_width)) refuse_width();
    for (std::size_t i = 0; i < width; ++i) {
      if (i < named) columns[i].push_back(row.cells[i]);
      // pandas and R write the index of the rows as a first column with no name.
      if (row.cells[i].empty() || i == 0 || (i < named && !columns[i].key.empty())) continue;
      if (i >= columns.size()) refuse_width();
      refuse(table.path, "line {}, column {}: {} stands in a column that has no name in the header", row.line, i + 1,
             quote(row.cells[i]));
    }
    table.lines.push_back(row.line);
  }
  if (table.lines.empty()) refuse(table.path, "has no rows below its header");
  if (!repeats.empty()) notes.push_back("passed over the header where it is repeated, on line " + listed(repeats));
  if (columns[0].key.empty()) notes.emplace_back("passed over the first column, which has no name");
  std::erase_if(columns, [](const Column& column) { return column.key.empty(); });
  std::ranges::sort(columns, {}, &Column::key);
}

}  // namespace

const Column& Table::at(std::string_view name) const {
  const std::string key = name_key(name);
  const auto found = std::ranges::lower_bound(columns, key, {}, &Column::key);
  if (found == columns.end() || found->key != key) refuse(path, "has no column {}", quote(name));
  return *found;
}

Rows Table::rows_where(const std::function<bool(std::size_t row)>& test) const {
  Rows rows;
  for (std::size_t row = 0; row < lines.size(); ++row) {
    if (test(row)) rows.push_back(row);
  }
  return rows;
}

Rows Table::rows_without(const Rows& left_out) const {
  return rows_where([&](std::size_t row) { return !std::ranges::binary_search(left_out, row); });
}

void Table::drop_rows(const Rows& rows) {
  const Rows kept = rows_without(rows);
  for (Column& column : columns) {
    Column shorter(column.name);
    for (const std::size_t row : kept) shorter.push_back(column[row]);
    column = std::move(shorter);
  }
  for (std::size_t i = 0; i < kept.size(); ++i) lines[i] = lines[kept[i]];
  lines.resize(kept.size());
}

Table read_csv(const path& file, const std::vector<std::string>& needed, const Hints& hints, const Recipe& recipe,
               Notes& notes) {
  Table table{file, hints, recipe.version};
  if (recipe.cells > 0 && hints.header.empty()) table.hints.header = "no";
  const bool has_header = table.hints.header != "no";
  std::string text = read_text(file, hints.encoding), separators = ",;\t|";
  // Excel's first line "sep=;" names the separator.
  if (text.starts_with("sep=") && text.find_first_of("\r\n") == 5 && std::ispunct(text[4] & 0xff) != 0) {
    separators = text[4];
    text.erase(0, 5);
  }
  Header best;
  for (const char separator : separators) {
    Header header = has_header ? find_header(text, separator, keys_of(needed)) : Header{separator};
    // With no header, the first row stands in. Any other separator then beats the comma, which may be a decimal mark.
    if (!has_header && CsvRows(text, separator).next(header.row))
      header.score = separator != ',' && header.row.filled() > 1;
    if (best.row.line == 0 || std::pair(header.score, header.row.filled()) > std::pair(best.score, best.row.filled()))
      best = header;
  }
  CsvRow& header = best.row;
  require_sound(file, header);
  if (header.filled() == 0) refuse(file, "is empty");
  table.separator = best.separator;
  CsvRows rows(text, table.separator);
  int64_t above = 0;
  for (CsvRow row; has_header && rows.next(row) && row.line < header.line;) ++above;
  if (above > 0) {
    notes.push_back(fmt::format("passed over {} above the header, line {}", counted(above, "row"), header.line));
  }
  if (!has_header) number_columns(file, header, recipe);
  for (const std::string& name : header.cells) table.columns.emplace_back(name);
  check_names(table, header, needed);
  read_rows(rows, keys_of(header.cells), table, notes);
  return table;
}

}  // namespace example
