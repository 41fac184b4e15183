#pragma once

#include <memory>

#include "lockstep/dist/rendezvous/decisions.h"

namespace lockstep::dist::detail {

// What rank setup decides for the whole process: its threads, its CPU code and its own stream of
// random numbers. The first group's choices stand as long as any group lives.
struct ProcessSettings {
  // Decides them, or joins in those that stand. A group holds the result.
  static std::shared_ptr<const ProcessSettings> join(const Settings& settings,
                                                     const std::vector<Peer>& peers, double cores);
};

}  // namespace lockstep::dist::detail
