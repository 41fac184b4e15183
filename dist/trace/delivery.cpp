#include "lockstep/dist/trace/delivery.h"

#include <algorithm>

#include "lockstep/dist/os/signals.h"
#include "lockstep/dist/os/text.h"

namespace lockstep::dist::detail {
namespace {

constexpr int kClockRoundTrips = 12;
constexpr size_t kTracePieceBytes = 1 << 20, kLongestTracePart = 64 << 20;

}  // namespace

bool TraceSender::connect(const Peer& coordinator, const TraceDial& dial, bool same_machine,
                          const KeepWaiting& keep_waiting) {
  same_machine_ = same_machine;
  channel_ = Channel(connect_to({coordinator.address, coordinator.port}, keep_waiting));
  channel_.send(dial);
  if (!channel_.await(keep_waiting)) return false;
  compare_clocks(keep_waiting);
  return !comparisons_.empty();
}

// Rank 0 read its clock at some moment of the round trip, so taking the middle errs by half of the
// trip at most. The quickest trip counts.
void TraceSender::compare_clocks(const KeepWaiting& keep_waiting) {
  Comparison best;
  for (int trip = 0; trip < kClockRoundTrips; ++trip) {
    const int64_t asked = activity::now_ns();
    channel_.send(ClockReading{});
    const auto answer = channel_.await(keep_waiting);
    const int64_t error = (activity::now_ns() - asked + 1) / 2;
    const auto reading = answer ? answer->as<ClockReading>() : std::nullopt;
    if (!reading) return;
    origin_ns_ = reading->origin_ns;
    if (error < best.error_ns) best = {asked + error, reading->ns - (asked + error), error};
  }
  // Ranks on one machine read one clock, unless the trips prove otherwise.
  if (same_machine_ && std::abs(best.offset_ns) <= best.error_ns) best = {best.at_ns, 0, 0};
  comparisons_.push_back(best);
}

int64_t TraceSender::shared_ns(int64_t own_ns) const {
  const Comparison &first = comparisons_.front(), &last = comparisons_.back();
  const auto between = static_cast<double>(std::max<int64_t>(last.at_ns - first.at_ns, 1));
  const double progress = std::clamp(static_cast<double>(own_ns - first.at_ns) / between, 0.0, 1.0);
  const auto drift = static_cast<double>(last.offset_ns - first.offset_ns) * progress;
  return own_ns + first.offset_ns + static_cast<int64_t>(drift) - origin_ns_;
}

bool TraceSender::deliver(TracePart part, const KeepWaiting& keep_waiting) {
  const std::string events = std::exchange(part.events, {});
  for (size_t sent = 0; sent < events.size(); sent += kTracePieceBytes) {
    channel_.queue(TracePart{.events = events.substr(sent, kTracePieceBytes), .is_last = 0});
  }
  part.clock_offset_ns = comparisons_.front().offset_ns;
  part.clock_error_ns = std::max(comparisons_.front().error_ns, comparisons_.back().error_ns);
  channel_.queue(part);
  while (const auto answer = channel_.await(keep_waiting)) {
    if (answer->as<Accept>()) return true;
  }
  return false;
}

TraceReceiver::TraceReceiver(int world_size, std::string session, int64_t origin_ns)
    : world_size_(world_size), session_(std::move(session)), origin_ns_(origin_ns) {
  thread_ = start_background_thread([this] { serve(); });
}

TraceReceiver::~TraceReceiver() {
  closing_ = true;
  waker_.wake();
  thread_.join();
}

void TraceReceiver::admit(Incoming& incoming) {
  const auto dial = incoming.greeting.as<TraceDial>();
  if (!dial || !same_secret(dial->session, session_)) return;
  if (dial->rank <= 0 || dial->rank >= world_size_) return;
  const std::lock_guard lock(mutex_);
  incoming.channel.raise_limit();
  incoming.channel.send(Accept{});
  senders_.push_back({dial->rank, std::move(incoming.channel)});
  waker_.wake();
}

void TraceReceiver::serve() {
  constexpr double kLongSleepSeconds = 60;
  Poller poller;
  std::unique_lock lock(mutex_);
  while (!closing_) {
    poller.clear();
    poller.watch(waker_.handle());
    for (const Sender& sender : senders_) sender.channel.watch_with(poller);
    lock.unlock();
    poller.wait(kLongSleepSeconds);
    waker_.reset(poller);
    lock.lock();
    for (Sender& sender : senders_) {
      if (!poller.ready(sender.channel.socket())) continue;
      sender.channel.flush();
      while (const auto packet = sender.channel.receive()) hear(sender, *packet);
    }
    senders_.remove_if([](const Sender& sender) { return !sender.channel.is_open(); });
    news_.notify_all();
  }
}

void TraceReceiver::hear(Sender& sender, const Packet& packet) {
  if (packet.as<ClockReading>()) {
    return sender.channel.send(ClockReading{activity::now_ns(), origin_ns_});
  }
  auto part = packet.as<TracePart>();
  if (part) sender.events += part->events;
  if (part && !part->is_last && sender.events.size() <= kLongestTracePart) return;
  if (part && part->is_last) {
    part->events = std::move(sender.events);
    parts_[sender.rank] = std::move(*part);
    sender.channel.send(Accept{});
  }
  sender.channel = Channel();
}

std::map<int, TracePart> TraceReceiver::collect(double seconds) {
  std::unique_lock lock(mutex_);
  news_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return senders_.empty(); });
  return std::exchange(parts_, {});
}

}  // namespace lockstep::dist::detail
