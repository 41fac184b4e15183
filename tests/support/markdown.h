#pragma once

#include <filesystem>
#include <string>
#include <vector>

// Reads the manual's pages.
namespace lockstep::test {

struct Page {
  std::vector<std::string> prose;
  std::vector<std::string> cpp_blocks;
};

std::vector<std::string> unindented_lines(const std::filesystem::path& file);
Page read_page(const std::filesystem::path& file);
// The targets of the links that name no host.
std::vector<std::string> relative_links_in(const std::vector<std::string>& lines);

}  // namespace lockstep::test
