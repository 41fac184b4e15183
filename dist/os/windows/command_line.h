#pragma once

#include <string>
#include <vector>

// Windows starts a program by its full path, and hands it one line, which it splits itself.
namespace lockstep::dist::detail {

// Looks where Windows does, and adds ".exe". Throws an InputError if there is no such program.
std::wstring find_program(const std::string& program);
// The line that a C or Python program splits into these very words.
std::wstring command_line(const std::vector<std::string>& words);

}  // namespace lockstep::dist::detail
