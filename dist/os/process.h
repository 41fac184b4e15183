#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

// This process, and the machine that it runs on.
namespace lockstep::dist::detail {

int process_id();
// The nearest ancestor that was started without this variable. Where the system does not show
// that, the parent.
int ancestor_without(const std::string& variable);
// A script keeps its commands in its own process group, and an interactive shell does not.
bool shares_process_group_with(int process);
std::string own_executable(const char* invoked_as);
using Environment = std::map<std::string, std::string>;
Environment own_environment();

std::string host_name();
// A container with a network of its own counts as another machine.
std::string machine_identity();
// Equal for processes that may run on the same cores.
std::string core_affinity();

// 128 bits from the system's generator, in hexadecimal.
std::string random_secret();
// Makes a folder that only this user can enter, unless there is one. Returns why not, or nothing.
std::string make_private_folder(const std::filesystem::path& path);

// std::exit skips the destructors of main's variables. It runs `action` instead, while this lives.
class AtExit {
 public:
  explicit AtExit(std::function<void()> action);
  ~AtExit();
  AtExit(const AtExit&) = delete;
  AtExit& operator=(const AtExit&) = delete;
};

}  // namespace lockstep::dist::detail
