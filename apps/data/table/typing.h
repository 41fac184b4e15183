#pragma once

#include "apps/data/table/options.h"
#include "apps/data/table/schema.h"
#include "apps/data/table/table.h"

namespace lockstep::apps::table {

// Decides which columns are inputs, and the type of each and of the target. Statistics and
// categories are left for `learn_table`. Inputs are sorted by name, so their order in the file
// does not matter.
Schema type_columns(const Table& table, std::string_view target, const Options& options,
                    Notices& notices);

}  // namespace lockstep::apps::table
