#pragma once

#include "tests/gpt/fixture.h"
#include "tests/support/process.h"

namespace lockstep::test {

inline Args operator+(Args first, const Args& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Outcome prompt_gpt(const std::filesystem::path& folder, const std::string& prompt,
                          const Args& flags = {}) {
  return run(Args{program("lockstep"), "predict", folder, "--prompt", prompt} + flags);
}

inline testing::AssertionResult gpt_exits(int code, const Outcome& outcome, Phrases phrases = {}) {
  if (outcome.code != code) return testing::AssertionFailure() << outcome;
  return contains(outcome.err, phrases);
}

// Each value of `key` in some JSON lines.
inline std::vector<float> json_numbers(const std::string& text, const std::string& key) {
  const std::string opening = '"' + key + "\":";
  std::vector<float> values;
  for (size_t at = text.find(opening); at != text.npos; at = text.find(opening, at + 1)) {
    values.push_back(std::stof(text.substr(at + opening.size(), 30)));
  }
  return values;
}

}  // namespace lockstep::test
