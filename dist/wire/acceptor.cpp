#include "lockstep/dist/wire/acceptor.h"

#include <cerrno>

#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr size_t kMostStrangers = 256;
constexpr int kAcceptsAtOnce = 64;
constexpr double kGreetingSeconds = 5;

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

void Gate::watch_with(Poller& poller) const {
  for (const Fd& listener : listeners_) poller.watch(listener);
  for (const Stranger& stranger : strangers_) stranger.channel.watch_with(poller);
}

void Gate::accept_strangers(const Fd& listener, double now) {
  for (int i = 0; i < kAcceptsAtOnce; ++i) {
    Fd socket = accept_from(listener);
    if (socket) {
      strangers_.push_back({Channel(std::move(socket)), now});
      continue;
    }
    if (errno != EMFILE && errno != ENFILE) return;
    LOCKSTEP_REQUIRE(!strangers_.empty(), "cannot accept a connection: {}; raise `ulimit -n`",
                     system_error_text());
    if (i == 0) strangers_.pop_front();
    return;
  }
}

std::vector<Gate::Visitor> Gate::admit(const Poller& poller) {
  const double now = clock_.now();
  for (const Fd& listener : listeners_) {
    if (poller.ready(listener)) accept_strangers(listener, now);
  }
  std::vector<Visitor> visitors;
  for (auto& [channel, arrival] : strangers_) {
    if (arrival < now && !poller.ready(channel.socket())) continue;
    auto greeting = channel.receive();
    if (!greeting) continue;
    if (greeting->header.version == kProtocolVersion) {
      visitors.push_back({std::move(channel), std::move(*greeting)});
    } else {
      channel.send(Refusal{fmt::format(
          "it speaks protocol version {}, but the job speaks {}. Use one build for all ranks",
          greeting->header.version, kProtocolVersion)});
    }
    channel = Channel();
  }
  std::erase_if(strangers_, [&](const Stranger& stranger) {
    return !stranger.channel.is_open() || now - stranger.arrival > kGreetingSeconds;
  });
  while (strangers_.size() > kMostStrangers) strangers_.pop_front();
  return visitors;
}

std::optional<Join> screen_join(Gate::Visitor& visitor, const Join& ours) {
  auto join = visitor.greeting.as<Join>();
  // A rank that followed an old posting gets no answer, so it reads the posting again.
  if (!join || (!join->nonce.empty() && !same_secret(join->nonce, ours.nonce))) return std::nullopt;
  const std::string objection = join->nonce == ours.nonce
                                    ? objection_to(*join, ours)
                                    : "it belongs to another job, which meets in another way";
  if (objection.empty()) return join;
  visitor.channel.send(Refusal{objection});
  return std::nullopt;
}

void refuse_taken_rank(Gate::Visitor& visitor, int rank) {
  visitor.channel.send(Refusal{fmt::format(
      "the job already has a rank {}. Give each process its own rank, and each job its own port",
      rank)});
}

}  // namespace lockstep::dist::detail
