#pragma once

#include "lockstep/dist/elastic/search.h"
#include "lockstep/dist/group/group.h"
#include "lockstep/dist/process_group.h"

namespace lockstep::dist::detail {

// Asks the job at settings.join to let this process in. Throws an InputError if it refuses, or if
// its terms are others.
Invitation knock(const Settings& settings, const std::vector<std::string>& terms);

// This process's place in an elastic job. It gives the group one generation of ranks after another,
// so that every handle to the group follows. It knows nothing of training.
class Membership {
 public:
  // Collective, but for a process that joins: that one belongs to no generation until it regroups.
  Membership(const ProcessGroup& group, const std::map<std::string, std::string>& terms);
  ~Membership();

  Door& door() { return *door_; }
  const Generation& generation() const { return generation_; }
  Fates& fates() { return fates_; }
  // What --join takes. Empty if the job has no token.
  std::string join_address() const;

  // Whether the group has failed because a rank or a link is gone, and not by an error.
  bool has_lost_rank() const;
  // Ends the group, if it has not failed, and forms the next: that may fail in turn. All ranks that
  // live must come here. Throws a plain Error if this process is out.
  void regroup(bool is_newcomer);
  // Once a collective has shown that all members took this generation.
  void establish();
  // The others go on as if this process had died.
  void drop_out(const std::string& reason);

 private:
  void open_door(const std::vector<std::string>& terms);
  void open_door_as_newcomer(const std::vector<std::string>& terms);
  double study_failure();
  Settings settings_for(const Connections& connections) const;

  const ProcessGroup handle_;
  Group& group_;
  std::optional<Door> door_;
  std::optional<Address> master_;  // While it is ours.
  Generation generation_;
  Fates fates_;
};

}  // namespace lockstep::dist::detail
