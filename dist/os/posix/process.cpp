#include "lockstep/dist/os/process.h"

#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os.h"

extern char** environ;

namespace lockstep::dist::detail {
namespace {

// The rest of the line that begins with `label`. Empty where the system has no such file.
std::string system_fact(const char* path, std::string_view label) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(label)) return line.substr(label.size(), 200);
  }
  return "";
}

}  // namespace

int process_id() { return getpid(); }

int ancestor_without(const std::string& variable) {
  for (int process = getppid();;) {
    const std::string folder = fmt::format("/proc/{}/", process);
    std::ifstream variables(folder + "environ");
    bool has_it = false;
    for (std::string entry; !has_it && std::getline(variables, entry, '\0');)
      has_it = entry.starts_with(variable + "=");
    const int parent = std::atoi(system_fact((folder + "status").c_str(), "PPid:").c_str());
    if (!has_it || parent <= 0) return process;
    process = parent;
  }
}

bool shares_process_group_with(int process) { return process > 0 && getpgid(process) == getpgrp(); }

std::string own_executable(const char* invoked_as) {
#if defined(__linux__) && !defined(LOCKSTEP_PORTABLE)
  std::error_code error;
  const auto path = std::filesystem::canonical("/proc/self/exe", error);
  if (!error) return path;
#endif
  return invoked_as;
}

Environment own_environment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const char* equals = std::strchr(*entry, '=');
    if (equals != nullptr) variables.emplace(std::string(*entry, equals - *entry), equals + 1);
  }
  return variables;
}

std::string host_name() {
  char name[256] = "";
  gethostname(name, sizeof name - 1);
  return name;
}

std::string machine_identity() {
  std::error_code absent;
  return fmt::format("{} {} {}", host_name(), system_fact("/proc/sys/kernel/random/boot_id", ""),
                     std::filesystem::read_symlink("/proc/self/ns/net", absent).string());
}

std::string core_affinity() { return system_fact("/proc/self/status", "Cpus_allowed_list:"); }

std::string random_secret() {
  uint64_t words[2];
  LOCKSTEP_REQUIRE(getentropy(words, sizeof words) == 0,
                   "the system gave no random numbers for the job's token");
  return fmt::format("{:016x}{:016x}", words[0], words[1]);
}

std::string make_private_folder(const std::filesystem::path& path) {
  if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) return os::last_error().message();
  struct stat found{};
  const bool is_private = lstat(path.c_str(), &found) == 0 && S_ISDIR(found.st_mode) &&
                          found.st_uid == geteuid() && (found.st_mode & 077) == 0;
  return is_private ? "" : "it is not a folder of this user's alone";
}

}  // namespace lockstep::dist::detail
