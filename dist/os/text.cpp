#include "lockstep/dist/os/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

namespace lockstep::dist::detail {

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr size_t kLongestList = 120;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (text.size() > kLongestList) return text + fmt::format(" and {} more", ranks.size() - first);
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first > 0 ? ", " : "", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
  }
  return text;
}

std::string rank_table(const std::vector<std::vector<std::string>>& rows) {
  constexpr size_t kMostLines = 24;
  std::vector<std::vector<int>> groups;
  int left_out = 0;
  for (int rank = 0; rank < std::ssize(rows); ++rank) {
    const auto same = std::find_if(groups.begin(), groups.end(),
                                   [&](const auto& group) { return rows[group[0]] == rows[rank]; });
    if (same != groups.end()) {
      same->push_back(rank);
    } else if (groups.size() < kMostLines) {
      groups.push_back({rank});
    } else {
      ++left_out;
    }
  }

  std::vector<std::vector<std::string>> lines;
  std::vector<size_t> widths;
  for (const auto& group : groups) {
    auto& cells = lines.emplace_back(rows[group[0]]);
    cells.insert(cells.begin(), name_ranks(group));
    widths.resize(std::max(widths.size(), cells.size()));
    for (size_t i = 0; i + 1 < cells.size(); ++i) widths[i] = std::max(widths[i], cells[i].size());
  }
  std::string table;
  for (const auto& cells : lines) {
    if (!table.empty()) table += '\n';
    for (size_t i = 0; i < cells.size(); ++i) table += fmt::format("  {:{}}", cells[i], widths[i]);
    table.erase(table.find_last_not_of(' ') + 1);
  }
  if (left_out > 0) table += fmt::format("\n  and {} more ranks", left_out);
  return table;
}

std::string printable(std::string_view text, size_t limit) {
  std::string safe(text.substr(0, limit));
  std::replace_if(
      safe.begin(), safe.end(), [](unsigned char c) { return (c < ' ' && c != '\n') || c == 127; },
      '?');
  return text.size() > limit ? safe + "..." : safe;
}

std::string unwrapped(std::string_view text) {
  constexpr std::string_view kWrapping = " \t\r\n\"'";
  text.remove_prefix(std::min(text.find_first_not_of(kWrapping), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(kWrapping) + 1));
}

std::vector<std::string> split_at_commas(const std::string& text) {
  std::vector<std::string> items;
  for (size_t start = 0, end = 0; !text.empty() && end != std::string::npos; start = end + 1) {
    end = text.find(',', start);
    items.push_back(text.substr(start, end - start));
  }
  return items;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool same_secret(std::string_view a, std::string_view b) {
  size_t difference = a.size() ^ b.size();
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) difference |= uint8_t(a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace lockstep::dist::detail
