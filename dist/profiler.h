#pragma once

#include <memory>
#include <string>

#include "lockstep/dist/process_group.h"

namespace lockstep::dist {

// A table and the findings, in lines of plain text.
std::string to_string(const Profile& profile);

// Keeps count of this rank's time for as long as it lives, in a fixed amount of memory:
//
//   dist::Profiler profiler(group);
//   trainer.train(steps);
//   const dist::Profile profile = profiler.gather();
//   if (group.rank() == 0) log_notice(to_string(profile));
class Profiler {
 public:
  explicit Profiler(const ProcessGroup& group);
  ~Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;

  // Collective. Every rank gets the same profile of the steps so far.
  Profile gather(CallSite site = CallSite::here()) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::dist
