#pragma once

#include <map>

#include "lockstep/dist/trace/step_timer.h"
#include "lockstep/dist/types.h"

namespace lockstep::dist::detail {

// Compares the accounts, which go by rank. A rank without one gets zeros, and then there are no
// findings.
Profile diagnose(const std::map<int, Account>& accounts, const GroupInfo& info);

// To about three digits, without the unit.
std::string milliseconds(double seconds);

}  // namespace lockstep::dist::detail
