#pragma once

#include <string>

namespace lockstep::apps {

// How a file becomes values. A run keeps the reading that it was trained with, since its weights
// mean nothing under another.
struct Reading {
  static constexpr int kLatestRules = 2;

  std::string encoding;  // As iconv names it. Empty: the default for the kind of file.
  int rules = kLatestRules;
  bool keeps_totals = false;  // Predictions must line up with the rows, and a sum may be chance.

  // Under the first rules, totals rows, row names, missing classes, lists and accounting formats
  // are not recognized, and arrays are taken unchecked.
  bool has_first_rules() const { return rules == 1; }
};

}  // namespace lockstep::apps
