#include "lockstep/kernels/os/loader.h"

#include <dlfcn.h>

namespace lockstep::os {

void* load_library(const std::string& file, bool global, std::string& problem) {
  void* library = dlopen(file.c_str(), RTLD_LAZY | (global ? RTLD_GLOBAL : RTLD_LOCAL));
  if (library == nullptr && problem.empty()) problem = dlerror();
  return library;
}

void* find_symbol(void* library, const char* name) {
  return dlsym(library != nullptr ? library : RTLD_DEFAULT, name);
}

}  // namespace lockstep::os
