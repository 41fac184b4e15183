#pragma once

#include <stdexcept>

namespace lockstep {

// Everything that the library throws. The message says what was asked, what was found and what to
// do. Programs exit with 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A bad flag, setting or file: the same command would fail again. Programs exit with 2.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
