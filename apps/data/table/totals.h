#pragma once

#include "apps/data/table/table.h"

namespace lockstep::apps::table {

// Whether the cells of `row` are the sums of the other rows, under whatever label. Where subtotals
// lie among those, each number is there twice, which is what `copies` = 2 looks for.
bool holds_totals(const Table& table, int64_t row, int copies = 1);

}  // namespace lockstep::apps::table
