#pragma once

#include "examples/apps/data/dataset.hpp"
#include "examples/apps/data/number_columns.hpp"

namespace example {

void drop_unlabelled_rows(Table& table, const Column& column, Notes& notes);

/// The class of each row. Sets the names of the classes: in the order of their values if all are numbers, else of
/// their text.
std::vector<int> read_labels(const NumberColumns& numbers, const Column& column, Dataset& dataset);

}  // namespace example
