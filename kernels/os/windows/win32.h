#pragma once

#ifndef NOMINMAX
#define NOMINMAX
#endif
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <memory>
#include <string>
#include <string_view>

#include "lockstep/kernels/os.h"

// What the Windows side of the system layer shares.
namespace lockstep::os {

constexpr DWORD kIsAFolder = 336;  // ERROR_DIRECTORY_NOT_SUPPORTED, which MinGW lacks.

// Keeps the cause for last_error(), since any call may overwrite the system's own. Returns false.
bool note_failure(DWORD cause = GetLastError());
inline bool succeeded(BOOL result) { return result != 0 || note_failure(); }

// Between UTF-8 and the system's UTF-16.
std::wstring widen(std::string_view text);
std::string narrow(std::wstring_view text);

// Only a handle's lower 32 bits count, and the invalid one is -1.
inline int number_of(HANDLE handle) { return handle == nullptr ? -1 : HandleToLong(handle); }
inline HANDLE handle_of(int number) { return LongToHandle(number); }

// For a new file, folder or object that only this user may open.
SECURITY_ATTRIBUTES* private_to_user();
bool is_owned_by_user(HANDLE file);

}  // namespace lockstep::os
