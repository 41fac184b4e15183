#pragma once

#include "apps/cli/command.h"
#include "apps/data/table/options.h"

namespace lockstep::apps::table {

// A flag for each of the options.
void add_flags(cli::Command& command, Options& options);

void add_encoding_flag(cli::Command& command, std::string& encoding, const std::string& help);
void add_decimal_flag(cli::Command& command, std::string& decimal);
// Takes names parted by commas, with CSV's quotes around one that holds a comma.
void add_names_flag(cli::Command& command, const std::string& flag, std::vector<std::string>& names,
                    const std::string& help);

}  // namespace lockstep::apps::table
