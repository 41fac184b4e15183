#include "lockstep/kernels/os/shared_library.h"

#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os/loader.h"

namespace lockstep::kernels::cuda {

SharedLibrary::SharedLibrary(const char* title, const std::string& file) : title_(title) {
  std::string reason;
  for (const char* folder :
       {"", LOCKSTEP_CUBLAS_FOLDER "/", LOCKSTEP_NCCL_FOLDER "/", LOCKSTEP_CUDNN_FOLDER "/"}) {
    handle_ = os::load_library(folder + file, /*global=*/false, reason);
    if (handle_ != nullptr) return;
  }
  fail("{} cannot be loaded ({}): install it, or add its folder to LD_LIBRARY_PATH", title, reason);
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = os::find_symbol(handle_, name);
  LOCKSTEP_REQUIRE(address != nullptr, "{} is too old, as it lacks {}: update it", title_, name);
  return address;
}

}  // namespace lockstep::kernels::cuda
