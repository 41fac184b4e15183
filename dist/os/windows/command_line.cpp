#include "lockstep/dist/os/windows/command_line.h"

#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os/windows/win32.h"

namespace lockstep::dist::detail {

std::wstring find_program(const std::string& program) {
  const std::wstring name = std::filesystem::path(os::widen(program)).make_preferred();
  std::wstring path(1 << 15, L'\0');
  DWORD length = 0;
  // Windows itself would add no ending to python3.12.
  for (const std::wstring& candidate : {name + L".exe", name}) {
    length = SearchPathW(nullptr, candidate.c_str(), nullptr, static_cast<DWORD>(path.size()),
                         path.data(), nullptr);
    if (length > 0) break;
  }
  if (length == 0 || length >= path.size()) {
    fail<InputError>("cannot start \"{}\": {}.", program,
                     name.find(L'\\') == name.npos ? "not found on PATH" : "there is no such file");
  }
  path.resize(length);
  // Windows would pass a script's words to cmd, which runs what follows an & in them.
  const std::wstring ending = std::filesystem::path(path).extension();
  if (_wcsicmp(ending.c_str(), L".bat") == 0 || _wcsicmp(ending.c_str(), L".cmd") == 0) {
    fail<InputError>("cannot start \"{0}\", as it is a script. Start it with: cmd /c {0}", program);
  }
  return path;
}

// Backslashes count double only before a quote.
std::wstring command_line(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words) {
    if (!line.empty()) line += ' ';
    if (!word.empty() && word.find_first_of(" \t\n\v\"*?") == word.npos) {
      line += word;
      continue;
    }
    line += '"';
    size_t backslashes = 0;
    for (const char letter : word) {
      if (letter == '"') line.append(backslashes + 1, '\\');
      backslashes = letter == '\\' ? backslashes + 1 : 0;
      line += letter;
    }
    line.append(backslashes, '\\') += '"';
  }
  return os::widen(line);
}

}  // namespace lockstep::dist::detail
