#include <cstdlib>
#include <sstream>

#include "lockstep/dist/launch.h"
#include "lockstep/dist/os/process.h"
#include "lockstep/kernels/os.h"

namespace lockstep::dist {

std::filesystem::path own_program(const char* invoked_as) {
  std::filesystem::path program = detail::own_executable(invoked_as);
  // Where the system does not tell, a bare name was found by the shell.
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; !program.has_parent_path() && std::getline(folders, folder, ':');) {
    std::error_code unreadable;
    if (is_regular_file(folder / program, unreadable)) program = folder / program;
  }
  return os::canonical(program);
}

}  // namespace lockstep::dist
