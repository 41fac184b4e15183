#pragma once

#include <csignal>
#include <thread>

namespace lockstep::dist::detail {

// A thread that takes no signals, so that they keep going to the program's own threads.
template <class Body>
std::thread start_background_thread(Body body) {
  struct BlockSignals {
    BlockSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &outer);
    }
    ~BlockSignals() { pthread_sigmask(SIG_SETMASK, &outer, nullptr); }
    sigset_t outer;
  } inherited;
  return std::thread(std::move(body));
}

}  // namespace lockstep::dist::detail
