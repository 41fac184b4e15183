#pragma once

#include <deque>

#include "lockstep/dist/wire/channel.h"

namespace lockstep::dist::detail {

// A connection that has said its first packet.
struct Incoming {
  Channel channel;
  Packet greeting;
};

// Listens for connections, and holds each until it has said one whole packet in our protocol.
// Garbage is dropped at once and silence after some seconds; neither holds anyone else up.
class Acceptor {
 public:
  void add(Handle listener) { listeners_.push_back(std::move(listener)); }
  // The listener that was added first.
  Handle release_first() { return std::move(listeners_.front()); }
  void watch_with(Poller& poller) const;
  // After the poller's wait.
  std::vector<Incoming> admit(const Poller& poller);

 private:
  struct Pending {
    Channel channel;
    double arrival;
  };
  void accept_pending(const Handle& listener, double now);

  std::vector<Handle> listeners_;
  std::deque<Pending> pending_;  // Oldest first.
  AwakeClock clock_;
};

// Answers a Join that cannot belong to the coordinator's job, whose own Join is `ours`. Returns
// the Join if it can, and leaves the answer to the caller.
std::optional<Join> screen_join(Incoming& incoming, const Join& ours);
void refuse_taken_rank(Incoming& incoming, int rank);

}  // namespace lockstep::dist::detail
