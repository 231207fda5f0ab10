// From the cells of a table to its samples.
#pragma once

#include "examples/apps/data/csv.hpp"
#include "examples/apps/data/number.hpp"

namespace example {

/// Up to this many values are categories or classes, whatever they look like.
inline constexpr std::size_t kFewValues = 20;

/// Whether `count` cells are few enough to be slips beside `usual` others.
inline bool is_rare(std::size_t count, std::size_t usual) { return count <= 1 + usual / 20; }

struct Category {
  std::size_t row = 0, count = 0;  // the first row with its usual spelling, and the number of its cells
};

/// The same for cells that differ at most in letter case and a final full stop, and so may be one category.
std::string loose_key(const Table& table, std::string_view cell);

/// In the order of their rows. Cells with one loose key are one category, unless two of their spellings are common.
std::vector<Category> find_categories(const Table& table, const Column& column, std::span<const std::size_t> rows);

/// For each row, the index of the value that is spelt like its cell, or else of the only one with its loose key, or -1.
std::vector<int> match_values(const Table& table, const Column& column, const std::vector<std::string>& values);

/// What the cells of a column look like. Each optional is the row of the first such cell.
struct NumberSurvey {
  std::int64_t numbers = 0, words = 0;  // a missing number is neither
  std::int64_t unmarked = 0;            // numbers like "950"
  std::string_view unit;                // the first that a number has
  std::optional<std::size_t> word;
  std::optional<std::size_t> point, comma;            // a number only with this decimal mark: "1.5", "1,5"
  std::optional<std::size_t> open_point, open_comma;  // a number with either: "1.234", "1,234"
};

/// The numbers of a table. Whether "1,234" has a decimal mark can be told only from other cells.
class NumberColumns {
 public:
  explicit NumberColumns(const Table& source);

  const NumberSurvey& survey(const Column& column) const { return surveys_[&column - table.columns.data()]; }
  /// One for each row, and NaN for a missing one. Refuses a cell that is not a number, or could be two.
  std::vector<double> values(const Column& column) const;
  /// The same, but refuses a number that cannot be compared with those in `unit`.
  std::vector<double> values_in(const Column& column, std::string_view unit) const;

  const Table& table;

 private:
  char decimal_mark(const Column& column) const;

  std::vector<NumberSurvey> surveys_;
  bool has_point_ = false, has_comma_ = false;  // as the decimal mark of any column of numbers
};

/// Drops the rows of sums and other statistics that spreadsheets add. A row that may be a sample gets a message.
void drop_totals(Table& table, const Column& label, Notes& notes);

void drop_unlabelled_rows(Table& table, const Column& column, Notes& notes);

/// The class of each row. Sets the names of the classes: in the order of their values if all are numbers, else of
/// their text.
std::vector<int> read_labels(const NumberColumns& numbers, const Column& column, Dataset& dataset);

/// Chooses the columns that can teach something, and takes their means, deviations and values from `train` alone.
std::vector<ColumnRecipe> fit_features(const NumberColumns& numbers, const Column& label,
                                       std::span<const std::size_t> train, Notes& notes);

/// f32 [rows, features]. Training and prediction both come through here.
norma::Tensor encode_features(const NumberColumns& numbers, const Recipe& recipe, const Rows& rows, Notes& notes);

}  // namespace example
