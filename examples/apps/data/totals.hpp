// The rows of sums that spreadsheets add to a table.
#pragma once

#include "examples/apps/data/csv.hpp"

namespace example {

/// Drops the rows that are called totals and are sums. A row that is only one of the two gets a message.
void drop_totals(Table& table, const Column& label, Notes& notes);

}  // namespace example
