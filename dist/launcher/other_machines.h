#pragma once

#include <exception>

#include "lockstep/dist/launcher/supervisor.h"

namespace lockstep::dist::detail {

// A launcher that gives up tells the other machines, whose ranks would wait for its own in vain.
// That takes up to kWithdrawalSeconds if some machine is not there to hear it.
class OtherMachines {
 public:
  explicit OtherMachines(const Job& job) : job_(job) {}

  void tell_of(const Verdict& verdict) const;
  // Of the launcher's own, such as a program that cannot be started.
  void tell_of(const std::exception& error) const;

 private:
  void withdraw(const std::string& cause, bool is_bad_input) const;

  const Job& job_;
  const int64_t start_ns_ = activity::now_ns();
};

}  // namespace lockstep::dist::detail
