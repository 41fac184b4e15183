#include "lockstep/dist/elastic/door.h"

#include <algorithm>

#include "lockstep/dist/os/signals.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

// The call that a suspension fell in, and the next, may finish on what the others sent before it.
constexpr int kCallsInDoubt = 3;

}  // namespace

Handle open_port(bool is_public) {
  const Address address = is_public ? Address::any(0) : Address::loopback(0);
  Handle listener = listen_on(bound_socket(address));
  LOCKSTEP_REQUIRE(listener, "cannot listen on {}: {}", address.host, os::last_error().message());
  return listener;
}

Door::Door(Participant own, Charter shared, const Settings& settings, Acceptor acceptor,
           const Presence& known)
    : self(std::move(own)),
      charter(std::move(shared)),
      token_(settings.token),
      longest_nap_(0.6 * std::min(settings.timeout, kRollCallPatience)),
      longest_stall_(0.6 * settings.timeout),
      acceptor_(std::move(acceptor)) {
  learn(known);
  thread_ = start_background_thread([this] {
    while (!stopping_) {
      try {
        serve_once();
      } catch (const Error&) {  // Out of descriptors. Callers try again.
        std::this_thread::sleep_for(std::chrono::duration<double>(kTickSeconds));
      }
    }
  });
}

Door::~Door() {
  stopping_ = true;
  waker_.wake();
  thread_.join();
}

void Door::serve_once() {
  poller_.clear();
  poller_.watch(waker_.handle());
  acceptor_.watch_with(poller_);
  {
    const std::lock_guard lock(mutex_);
    for (const Caller& caller : callers_) caller.channel.watch_with(poller_);
  }
  poller_.wait();
  waker_.reset(poller_);

  const std::lock_guard lock(mutex_);
  note_awake();
  for (Incoming& incoming : acceptor_.admit(poller_)) greet(incoming);
  const bool is_due = activity::now_ns() >= next_heartbeat_ns_;
  if (is_due) next_heartbeat_ns_ = activity::now_ns() + static_cast<int64_t>(kTickSeconds * 5e8);
  for (auto& [channel, pledge] : callers_) {
    while (const auto packet = channel.receive()) {
      pledge = packet->as<Pledge>();
      news_.wake();
    }
    if (is_due && !channel.has_backlog()) channel.queue(current_presence());
    channel.flush();
  }
  std::erase_if(callers_, [](const Caller& caller) { return !caller.channel.is_open(); });
  has_newcomer_ = std::any_of(callers_.begin(), callers_.end(), [](const Caller& caller) {
    return caller.pledge && caller.pledge->is_newcomer;
  });
}

void Door::greet(Incoming& incoming) {
  Channel& channel = incoming.channel;
  if (const auto hail = incoming.greeting.as<Hail>()) {
    if (!same_secret(hail->secret, charter.secret) || hail->callee != self.id)
      return channel.send(Refusal{"that process is not here"});
    const Address origin = Address::remote_end_of(channel.socket());
    if (!origin.host.empty() && !origin.is_loopback()) hosts_[hail->machine] = origin.host;
    channel.raise_limit();
    channel.send(current_presence());
    callers_.push_back({std::move(channel)});
  } else if (const auto knock = incoming.greeting.as<Knock>()) {
    if (token_.empty() || !same_secret(knock->token, token_)) {
      return channel.send(
          Refusal{"its token is not the job's. Set LOCKSTEP_TOKEN to the same secret for the job, "
                  "before it starts, and for all that join"});
    }
    channel.send(Invitation{charter, self.machine, current_presence()});
    callers_.push_back({std::move(channel)});  // Until it has all been sent.
  } else if (incoming.greeting.as<Join>()) {
    channel.send(Refusal{"a job is already running on that port. To enter it, add --join"});
  }
}

Presence Door::current_presence() const {
  Presence now{lineage_, {}, {unheard_.begin(), unheard_.end()}};
  for (const auto& [machine, host] : hosts_) now.routes.push_back({machine, host});
  return now;
}

Presence Door::presence() const {
  const std::lock_guard lock(mutex_);
  return current_presence();
}

bool Door::learn(const Presence& other) {
  const std::lock_guard lock(mutex_);
  for (const Route& route : other.routes) hosts_.try_emplace(route.machine, route.host);
  return lineage_.merge(other.lineage);
}

void Door::propose(const Generation& next) {
  const std::lock_guard lock(mutex_);
  lineage_.propose(next);
}

void Door::set_unheard(const Ids& ids) {
  const std::lock_guard lock(mutex_);
  unheard_ = ids;
}

std::string Door::host_of(const std::string& machine) const {
  if (machine == self.machine) return Address::loopback(0).host;
  const std::lock_guard lock(mutex_);
  const auto found = hosts_.find(machine);
  return found != hosts_.end() ? found->second : "";
}

std::optional<std::vector<Door::Caller>> Door::take_pledged(const Ids& needed) {
  const std::lock_guard lock(mutex_);
  const auto pledged = std::stable_partition(callers_.begin(), callers_.end(),
                                             [](const Caller& caller) { return !caller.pledge; });
  for (const std::string& id : needed) {
    const auto is_its = [&](const Caller& caller) { return caller.pledge->who.id == id; };
    if (std::none_of(pledged, callers_.end(), is_its)) return std::nullopt;
  }
  std::vector<Caller> taken(std::make_move_iterator(pledged),
                            std::make_move_iterator(callers_.end()));
  callers_.erase(pledged, callers_.end());
  has_newcomer_ = false;
  waker_.wake();
  return taken;
}

void Door::note_awake() {
  const auto before = std::exchange(awake_, std::chrono::system_clock::now());
  const auto since = [&](auto time) {
    return std::chrono::duration<double>(awake_ - time).count();
  };
  // A roll call drops a rank soon, but comes only when the job has stood still for a timeout.
  if (longest_nap_ > 0 && since(before) > longest_nap_ && since(progressed_) > longest_stall_)
    calls_in_doubt_ = kCallsInDoubt;
}

bool Door::was_suspended() {
  const std::lock_guard lock(mutex_);
  note_awake();
  return calls_in_doubt_ > 0;
}

void Door::note_progress() {
  const std::lock_guard lock(mutex_);
  note_awake();
  progressed_ = awake_;
  if (calls_in_doubt_ > 0) --calls_in_doubt_;
}

}  // namespace lockstep::dist::detail
