#pragma once

#include <string>

namespace lockstep::kernels::cuda {

// A library that is loaded when it is needed, and stays. Linking cuBLAS would cost every run on the
// CPU its load time and memory, and no program would start where it is missing.
class SharedLibrary {
 public:
  // Looks where the system does, and then where the build found it. Throws if it is in neither.
  SharedLibrary(const char* title, const std::string& file);

  template <class Signature>
  Signature* function(const char* name) const {
    return reinterpret_cast<Signature*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  const char* title_;
  void* handle_ = nullptr;
};

}  // namespace lockstep::kernels::cuda

// Declares a member that points to the function of that name in `library`. The second step lets
// the headers' own macros turn cublasCreate into cublasCreate_v2.
#define LOCKSTEP_IMPORT(name) LOCKSTEP_IMPORT_AS_SPELLED(name)
#define LOCKSTEP_IMPORT_AS_SPELLED(name) \
  decltype(&::name) name = library.function<decltype(::name)>(#name)
