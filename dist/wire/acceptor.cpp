#include "lockstep/dist/wire/acceptor.h"

#include <algorithm>

#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr size_t kMostPending = 256, kAcceptsAtOnce = 64;
constexpr double kGreetingSeconds = 5;

// Callers that have not spoken get only a small part of the process's file descriptors.
size_t most_pending() {
  return std::clamp<uint64_t>(os::open_file_limit().value_or(UINT64_MAX) / 8, 2, kMostPending);
}

// The token comes first, so that a stranger learns nothing about the job.
std::string objection_to(const Join& join, const Join& ours) {
  if (!same_secret(join.token, ours.token)) {
    return "its token differs, so it belongs to another job. Give each job its own port, and all "
           "ranks of one job the same LOCKSTEP_TOKEN";
  }
  if (join.job != ours.job) {
    return fmt::format("it belongs to job {}, but the port serves another job. Set MASTER_PORT",
                       printable(join.job));
  }
  if (join.world_size != ours.world_size) {
    return fmt::format("its world size is {}, but the job's is {}. Give all ranks the same",
                       join.world_size, ours.world_size);
  }
  if (join.rank < 1 || join.rank >= ours.world_size) {
    return fmt::format("only ranks 1 to {} can join", ours.world_size - 1);
  }
  return "";
}

}  // namespace

void Acceptor::watch_with(Poller& poller) const {
  for (const Handle& listener : listeners_) poller.watch(listener);
  for (const Pending& pending : pending_) pending.channel.watch_with(poller);
}

void Acceptor::accept_pending(const Handle& listener, double now) {
  const size_t at_once = std::min(kAcceptsAtOnce, most_pending() / 2);
  for (size_t i = 0; i < at_once; ++i) {
    Handle socket = accept_from(listener);
    if (socket) {
      pending_.push_back({Channel(std::move(socket)), now});
      continue;
    }
    const std::error_code error = os::last_error();
    if (error != std::errc::too_many_files_open &&
        error != std::errc::too_many_files_open_in_system)
      return;
    LOCKSTEP_REQUIRE(!pending_.empty(), "cannot accept a connection: {}; raise `ulimit -n`",
                     error.message());
    if (i == 0) pending_.pop_front();
    return;
  }
}

std::vector<Incoming> Acceptor::admit(const Poller& poller) {
  const double now = clock_.now();
  for (const Handle& listener : listeners_) {
    if (poller.ready(listener)) accept_pending(listener, now);
  }
  std::vector<Incoming> greeted;
  for (auto& [channel, arrival] : pending_) {
    if (arrival < now && !poller.ready(channel.socket())) continue;
    auto greeting = channel.receive();
    if (!greeting) continue;
    if (greeting->header.version == kProtocolVersion) {
      greeted.push_back({std::move(channel), std::move(*greeting)});
    } else {
      channel.send(Refusal{fmt::format(
          "it speaks protocol version {}, but the job speaks {}. Use one build for all ranks",
          greeting->header.version, kProtocolVersion)});
    }
    channel = Channel();
  }
  std::erase_if(pending_, [&](const Pending& pending) {
    return !pending.channel.is_open() || now - pending.arrival > kGreetingSeconds;
  });
  while (!pending_.empty() && pending_.size() > most_pending()) pending_.pop_front();
  return greeted;
}

std::optional<Join> screen_join(Incoming& incoming, const Join& ours) {
  auto join = incoming.greeting.as<Join>();
  // A rank that followed an old published address gets no answer, so it reads the store again.
  if (!join || (!join->nonce.empty() && !same_secret(join->nonce, ours.nonce))) return std::nullopt;
  const std::string objection = join->nonce == ours.nonce
                                    ? objection_to(*join, ours)
                                    : "it belongs to another job, which meets in another way";
  if (objection.empty()) return join;
  incoming.channel.send(Refusal{objection});
  return std::nullopt;
}

void refuse_taken_rank(Incoming& incoming, int rank) {
  incoming.channel.send(Refusal{fmt::format(
      "the job already has a rank {}. Give each process its own rank, and each job its own port",
      rank)});
}

}  // namespace lockstep::dist::detail
