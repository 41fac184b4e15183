#pragma once

#include <deque>

#include "lockstep/dist/wire/channel.h"

namespace lockstep::dist::detail {

// Listens for connections, and holds each until it has said one whole packet in our protocol.
// Garbage is dropped at once and silence after some seconds; neither holds anyone else up.
class Gate {
 public:
  struct Visitor {
    Channel channel;
    Packet greeting;
  };

  void add(Fd listener) { listeners_.push_back(std::move(listener)); }
  void watch_with(Poller& poller) const;
  // After the poller's wait.
  std::vector<Visitor> admit(const Poller& poller);

 private:
  struct Stranger {
    Channel channel;
    double arrival;
  };
  void accept_strangers(const Fd& listener, double now);

  std::vector<Fd> listeners_;
  std::deque<Stranger> strangers_;  // Oldest first.
  AwakeClock clock_;
};

// Answers a Join that cannot belong to the coordinator's job, whose own Join is `ours`. Returns
// the Join if it can, and leaves the answer to the caller.
std::optional<Join> screen_join(Gate::Visitor& visitor, const Join& ours);
void refuse_taken_rank(Gate::Visitor& visitor, int rank);

}  // namespace lockstep::dist::detail
