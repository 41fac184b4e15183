#include "lockstep/kernels/os/loader.h"

#include "lockstep/kernels/os/windows/win32.h"

namespace lockstep::os {

void* load_library(const std::string& file, bool /*global*/, std::string& problem) {
  HMODULE library = LoadLibraryW(widen(file).c_str());
  if (!succeeded(library != nullptr) && problem.empty())
    problem = file + ": " + last_error().message();
  return library;
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

}  // namespace lockstep::os
