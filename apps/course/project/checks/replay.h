#pragma once

// Plays the journals through, on a network with no buffers: a send ends only with its recv. So a
// deadlock is found by reasoning and not by a timeout, even where short messages would slip by.

#include "checks/journal.h"

namespace course {

struct Delivery {
  int from, to;
  size_t send, recv;  // Places in the two ranks' journals.
  int hop;            // From 1: one more than the later of the two ranks had behind it.
};

struct Replay {
  std::vector<Delivery> deliveries;
  int hops = 0;
  bool finished = false;  // All ranks have returned.
  std::string fault;      // A deadlock, or calls that do not match. It ends with the usual cause.
};

Replay replay(const Journals& journals);

}  // namespace course
