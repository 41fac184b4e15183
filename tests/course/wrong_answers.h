#pragma once

#include <string>
#include <utility>
#include <vector>

namespace lockstep::test {

// A solution with a typical mistake made in it, and what its check must then say.
struct WrongAnswer {
  std::string exercise, mistake;
  std::vector<std::pair<std::string, std::string>> edits;  // The right text, and the wrong.
  std::vector<std::string> phrases;
};

std::vector<WrongAnswer> wrong_answers();

}  // namespace lockstep::test
