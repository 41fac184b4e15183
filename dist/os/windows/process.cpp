#include "lockstep/dist/os/process.h"

#include <fmt/format.h>

#include "lockstep/dist/os/windows/native.h"
#include "lockstep/kernels/detail/check.h"

// These need the headers above.
#include <bcrypt.h>
#include <tlhelp32.h>

namespace lockstep::dist::detail {

int process_id() { return static_cast<int>(GetCurrentProcessId()); }

int ancestor_without(const std::string& /*variable*/) {
  const Handle all = own(CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0));
  PROCESSENTRY32W entry{.dwSize = sizeof entry};
  for (BOOL found = Process32FirstW(native(all), &entry); found != 0;
       found = Process32NextW(native(all), &entry)) {
    if (entry.th32ProcessID == GetCurrentProcessId())
      return static_cast<int>(entry.th32ParentProcessID);
  }
  return 0;
}

bool shares_process_group_with(int /*process*/) { return false; }  // Windows does not tell.

std::string own_executable(const char* invoked_as) {
  std::wstring path(1 << 15, L'\0');
  path.resize(GetModuleFileNameW(nullptr, path.data(), static_cast<DWORD>(path.size())));
  return path.empty() ? invoked_as : os::narrow(path);
}

// In capitals, since Path and PATH are one variable here.
Environment own_environment() {
  const std::unique_ptr<wchar_t, decltype(&FreeEnvironmentStringsW)> block(GetEnvironmentStringsW(),
                                                                           FreeEnvironmentStringsW);
  Environment variables;
  for (std::wstring_view entry = block.get(); !entry.empty();
       entry = entry.data() + entry.size() + 1) {
    const size_t equals = entry.find(L'=', 1);  // Each drive's current folder begins with one.
    if (equals == entry.npos) continue;
    std::wstring name(entry.substr(0, equals));
    for (wchar_t& letter : name) letter -= letter >= L'a' && letter <= L'z' ? L'a' - L'A' : 0;
    variables.emplace(os::narrow(name), os::narrow(entry.substr(equals + 1)));
  }
  return variables;
}

std::string host_name() {
  wchar_t name[256];
  DWORD length = std::size(name);
  if (GetComputerNameExW(ComputerNamePhysicalDnsHostname, name, &length) == 0) return "";
  return os::narrow({name, length});
}

// The identifier is made when Windows is installed.
std::string machine_identity() {
  wchar_t identifier[64] = L"";
  DWORD bytes = sizeof identifier;
  RegGetValueW(HKEY_LOCAL_MACHINE, LR"(SOFTWARE\Microsoft\Cryptography)", L"MachineGuid",
               RRF_RT_REG_SZ, nullptr, identifier, &bytes);
  return fmt::format("{} {}", host_name(), os::narrow(identifier));
}

std::string core_affinity() {
  DWORD_PTR allowed = 0, all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  return fmt::format("{:x}", allowed);
}

std::string random_secret() {
  uint64_t words[2];
  LOCKSTEP_REQUIRE(BCryptGenRandom(nullptr, reinterpret_cast<PUCHAR>(words), sizeof words,
                                   BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0,
                   "the system gave no random numbers for the job's token");
  return fmt::format("{:016x}{:016x}", words[0], words[1]);
}

std::string make_private_folder(const std::filesystem::path& path) {
  if (!os::succeeded(CreateDirectoryW(path.c_str(), os::private_to_user())) && !is_directory(path))
    return os::last_error().message();
  const bool is_own = os::File(path, os::File::Mode::peek).belongs_to_this_user();
  return is_own ? "" : "it is not a folder of this user's alone";
}

}  // namespace lockstep::dist::detail
