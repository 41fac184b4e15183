#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::dist::detail {

// "rank 2", or "ranks 0, 2-5". The ranks are in ascending order.
std::string name_ranks(const std::vector<int>& ranks);

// One indented line for each distinct row, headed by the ranks that share it, in aligned columns.
// `rows` holds each rank's cells.
std::string rank_table(const std::vector<std::vector<std::string>>& rows);

// Text from another process, cut to a length and safe to print on a terminal.
std::string printable(std::string_view text, size_t limit = 200);

// Without the spaces, line ends and quotes that a script or an env file may leave around a value.
std::string unwrapped(std::string_view text);

std::vector<std::string> split_at_commas(const std::string& text);

// Empty if the variable is unset.
std::string environment(const char* name);

// The whole text as a decimal integer.
inline std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

// Takes the same time wherever the texts differ.
bool same_secret(std::string_view a, std::string_view b);

}  // namespace lockstep::dist::detail
