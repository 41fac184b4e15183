#pragma once

#include <string>
#include <vector>

#include "apps/cli/command.h"

namespace lockstep::cli {

// Stores the flags' values and returns the chosen command; null if --help or --version answered.
Command* parse(Command& root, std::vector<std::string> words);

}  // namespace lockstep::cli
