#include "tests/support/markdown.h"

#include <algorithm>
#include <sstream>

#include "tests/support/files.h"

namespace lockstep::test {

std::vector<std::string> unindented_lines(const std::filesystem::path& file) {
  std::vector<std::string> lines;
  std::istringstream text(read_file(file));
  for (std::string line; std::getline(text >> std::ws, line);) lines.push_back(line);
  return lines;
}

Page read_page(const std::filesystem::path& file) {
  Page page;
  std::string fence;
  for (const std::string& line : unindented_lines(file)) {
    if (line.starts_with("```")) {
      fence = !fence.empty() ? "" : line == "```c++" ? "```cpp" : line;
      if (fence == "```cpp") page.cpp_blocks.emplace_back("\n");
    } else if (fence == "```cpp") {
      page.cpp_blocks.back() += line + "\n";
    } else if (fence.empty()) {
      page.prose.push_back(line);
    }
  }
  return page;
}

std::vector<std::string> relative_links_in(const std::vector<std::string>& lines) {
  std::vector<std::string> links;
  for (const std::string& line : lines) {
    for (size_t at = line.find("]("); at != std::string::npos; at = line.find("](", at + 1)) {
      const bool in_code = std::count(line.data(), line.data() + at, '`') % 2 == 1;
      const std::string link = line.substr(at + 2, line.find(')', at) - at - 2);
      if (!in_code && link.find("://") == std::string::npos) links.push_back(link);
    }
  }
  return links;
}

}  // namespace lockstep::test
