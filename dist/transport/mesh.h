#pragma once

#include <atomic>

#include "lockstep/dist/transport/group_state.h"
#include "lockstep/dist/transport/link.h"
#include "lockstep/dist/wire/acceptor.h"

namespace lockstep::dist::detail {

// This rank's links, each made when it is first needed. Of a pair the higher rank dials, and the
// lower rank's monitor thread answers, whatever its program is doing.
class Mesh {
 public:
  Mesh(int rank, std::vector<Peer> peers, std::string session, bool share_memory, double timeout,
       GroupState& state);

  // Null while a higher rank has not dialed yet.
  Link* link_to(int peer) {
    if (Link* link = ready_[peer].load(std::memory_order_acquire)) return link;
    return peer < rank_ ? dial(peer) : nullptr;
  }
  // On the monitor's thread.
  void answer(Incoming& incoming);
  // Also there. A link would show that its rank has ended; without one, only its closed port does.
  bool has_gone_unlinked(int peer) const;

 private:
  Link* dial(int peer);
  Link* install(int peer, std::unique_ptr<Link> link);
  void note_fallback(int peer, const std::string& problem);

  int rank_;
  std::vector<Peer> peers_;
  std::string session_;
  bool share_memory_;
  double timeout_;
  bool told_of_fallback_ = false;
  GroupState& state_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<std::atomic<Link*>> ready_;
};

}  // namespace lockstep::dist::detail
