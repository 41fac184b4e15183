// Before GCC 12.3, a path is made from a string as if that were Latin-1, though it gives UTF-8 back
// (GCC's bug 95048). For such a compiler cmake/windows.cmake has the linker put this function in
// the place of the one at fault, std::codecvt<wchar_t, char>::do_in.
#include <algorithm>
#include <locale>

#include "lockstep/kernels/os/windows/win32.h"

extern "C" std::codecvt_base::result lockstep_decode_path(
    const void* /*facet*/, std::mbstate_t& /*state*/, const char* from, const char* from_end,
    const char*& from_next, wchar_t* to, const wchar_t* to_end, wchar_t*& to_next) {
  const std::wstring wide = lockstep::os::widen({from, from_end});
  const bool fits = std::ssize(wide) <= to_end - to;
  from_next = fits ? from_end : from;
  to_next = fits ? std::copy(wide.begin(), wide.end(), to) : to;
  return fits ? std::codecvt_base::ok : std::codecvt_base::partial;
}
