#include "examples/apps/data/csv_dialect.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "examples/apps/data/csv_rows.hpp"
#include "examples/apps/data/number.hpp"

namespace example {
namespace {

using std::int64_t;
using std::filesystem::path;

constexpr int kRowsSearchedForHeader = 100;

/// A byte order mark tells UTF-16. Other text is UTF-8 if it is valid as that, and else Windows-1252.
void convert_to_utf8(const path& file, std::string& text, Notes& notes) {
  const auto convert = [&](const char* encoding, std::string_view cause) {
    std::optional<std::string> converted = to_utf8(text, encoding);
    if (!converted) refuse(file, cause);
    require_csv_size(file, std::ssize(*converted));
    text = std::move(*converted);
  };

  if (text.starts_with("PK\3\4") || text.starts_with("\xd0\xcf\x11\xe0")) {
    refuse(file, "is a workbook or a zip file, but needs to be CSV. Save the sheet as CSV");
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) convert("UTF-16", "is not valid UTF-16");
  const auto line_of = [&](std::size_t byte) { return last_line(std::string_view(text).substr(0, byte)); };
  if (const std::size_t zero = text.find('\0'); zero != std::string::npos) {
    refuse(file, fmt::format("line {} has a zero byte, but needs text. Save it as CSV in UTF-8", line_of(zero)));
  }
  constexpr std::string_view kByteOrderMark = "\ufeff";
  if (const std::size_t valid = utf8_length(text); valid < text.size()) {
    const std::string cause = fmt::format("line {} is not UTF-8", line_of(valid));
    if (text.starts_with(kByteOrderMark)) refuse(file, cause + ", but the file's byte order mark says so");
    convert("WINDOWS-1252", cause + ", and the file is not Windows-1252. Save it as UTF-8");
    notes.push_back(cause + ", so the file is read as Windows-1252");
  }
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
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

}  // namespace

Dialect Dialect::guess(const path& file, std::string& text, const std::vector<std::string>& needed, Notes& notes) {
  convert_to_utf8(file, text, notes);
  const Header header = find_header(text, needed);
  return {.separator = header.separator, .header_line = header.row.line};
}

void Dialect::observe(const NumberSurvey& column) {
  has_point |= column.words == 0 && column.point;
  has_comma |= column.words == 0 && column.comma;
}

DecimalMark Dialect::decimal_mark(const NumberSurvey& column) const {
  // The column's own cells decide first, then the other columns, and last the separator.
  if (column.point || column.comma) return {.mark = column.point ? '.' : ','};
  if (has_point != has_comma) return {.mark = has_point ? '.' : ','};
  const bool all_have_one_mark = column.unmarked == 0 && column.open_point.has_value() != column.open_comma.has_value();
  if (!has_point && !has_comma && separator != ',' && all_have_one_mark) {
    return {.mark = column.open_point ? '.' : ',', .assumed = true};
  }
  const bool point_is_usual = separator == ',' && !has_comma;
  return {.mark = '.', .ambiguous_row = column.open_comma || point_is_usual ? column.open_comma : column.open_point};
}

}  // namespace example
