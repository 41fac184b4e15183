// Who runs this process, and what is theirs.
#include "lockstep/kernels/os/windows/win32.h"

// These need the header above.
#include <aclapi.h>
#include <sddl.h>

namespace lockstep::os {
namespace {

// "S-1-5-21-..."
std::string text_of(PSID id) {
  wchar_t* text = nullptr;
  if (ConvertSidToStringSidW(id, &text) == 0) return "";
  const std::unique_ptr<void, decltype(&LocalFree)> owner(text, LocalFree);
  return narrow(text);
}

// The answer to either question begins with a pointer to the identifier.
std::string own_identifier(TOKEN_INFORMATION_CLASS which) {
  HANDLE token = nullptr;
  PSID answer[32] = {};
  DWORD size = 0;
  if (OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token) == 0) return "";
  GetTokenInformation(token, which, static_cast<void*>(answer), sizeof answer, &size);
  CloseHandle(token);
  return text_of(answer[0]);
}

}  // namespace

uint64_t user_id() {
  return static_cast<uint32_t>(std::hash<std::string>()(own_identifier(TokenUser)));
}

SECURITY_ATTRIBUTES* private_to_user() {
  static SECURITY_ATTRIBUTES attributes = [] {
    SECURITY_ATTRIBUTES made{sizeof made, nullptr, FALSE};
    // One user owns it, even as an administrator, and has all rights. None come from the folder.
    const std::string user = own_identifier(TokenUser);
    const std::wstring rule = widen("O:" + user + "D:P(A;OICI;GA;;;" + user + ")");
    ConvertStringSecurityDescriptorToSecurityDescriptorW(rule.c_str(), SDDL_REVISION_1,
                                                         &made.lpSecurityDescriptor, nullptr);
    return made;
  }();
  return &attributes;
}

bool is_owned_by_user(HANDLE file) {
  // A FAT drive keeps no owners, and a server has names of its own for its users.
  DWORD features = 0;
  FILE_REMOTE_PROTOCOL_INFO remote{};
  if ((GetVolumeInformationByHandleW(file, nullptr, 0, nullptr, nullptr, &features, nullptr, 0) !=
           0 &&
       (features & FILE_PERSISTENT_ACLS) == 0) ||
      GetFileInformationByHandleEx(file, FileRemoteProtocolInfo, &remote, sizeof remote) != 0)
    return true;
  PSID id = nullptr;
  PSECURITY_DESCRIPTOR descriptor = nullptr;
  if (GetSecurityInfo(file, SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION, &id, nullptr, nullptr,
                      nullptr, &descriptor) != ERROR_SUCCESS)
    return false;
  const std::string owner = text_of(id);
  LocalFree(descriptor);
  // What an administrator makes belongs to the administrators.
  return owner == own_identifier(TokenUser) || owner == own_identifier(TokenOwner);
}

}  // namespace lockstep::os
