#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lockstep::apps::table {

// The flags that overrule what would be worked out from a table.
struct Options {
  std::vector<std::string> ignore, categorical;  // Names of columns.
  std::string task = "auto";                     // Or classify, or regress.
  std::string decimal = "auto";                  // Or point, or comma.
  std::optional<double> holdout;                 // The share of rows kept for testing.
  bool verbatim = false;                         // Categories match only if spelled alike.

  bool operator==(const Options&) const = default;
};

}  // namespace lockstep::apps::table
