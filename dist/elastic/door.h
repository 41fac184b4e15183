#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>

#include "lockstep/dist/elastic/messages.h"
#include "lockstep/dist/settings.h"
#include "lockstep/dist/wire/acceptor.h"

namespace lockstep::dist::detail {

// How long a member that was not the cause gets to answer, once a silence has ended the group.
constexpr double kRollCallPatience = 2;

// On loopback, or else on every interface. The system chooses the port.
Handle open_port(bool is_public);

// The one port that a process keeps through all generations, with a thread that answers it whatever
// the program is doing. So a refused connection proves that the process has gone, and silence that
// it is frozen or cut off. It also holds what the process knows of the job.
class Door {
 public:
  struct Caller {
    Channel channel;
    std::optional<Pledge> pledge = {};
  };

  Door(Participant self, Charter charter, const Settings& settings, Acceptor acceptor,
       const Presence& known);
  ~Door();

  const Participant self;
  const Charter charter;

  Presence presence() const;
  // True if the lineage has changed.
  bool learn(const Presence& other);
  void propose(const Generation& next);
  void set_unheard(const Ids& ids);
  // Where that machine is reached from here. Empty if we do not know.
  std::string host_of(const std::string& machine) const;

  // Woken by each pledge.
  const Waker& news() const { return news_; }
  bool has_newcomer() const { return has_newcomer_.load(std::memory_order_relaxed); }
  // All who have pledged, if `needed` are among them.
  std::optional<std::vector<Caller>> take_pledged(const Ids& needed);

  // Whether the others may have given this process up, and even have finished without it.
  bool was_suspended();
  // After each call that all ranks completed together.
  void note_progress();

 private:
  void serve_once();
  void greet(Incoming& incoming);
  void note_awake();
  Presence current_presence() const;

  const std::string token_;
  const double longest_nap_, longest_stall_;
  Acceptor acceptor_;
  Poller poller_;
  Waker waker_, news_;
  int64_t next_heartbeat_ns_ = 0;
  std::atomic<bool> stopping_{false}, has_newcomer_{false};

  mutable std::mutex mutex_;
  std::vector<Caller> callers_;
  Lineage lineage_;
  std::map<std::string, std::string> hosts_;  // By machine.
  Ids unheard_;
  // The wall clock, since the steady one stands still while a laptop sleeps.
  std::chrono::system_clock::time_point awake_ = std::chrono::system_clock::now(),
                                        progressed_ = awake_;
  int calls_in_doubt_ = 0;

  std::thread thread_;
};

}  // namespace lockstep::dist::detail
