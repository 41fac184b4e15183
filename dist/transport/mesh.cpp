#include "lockstep/dist/transport/mesh.h"

#include <algorithm>

#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

// TCP repeats a lost first packet only after a second.
constexpr double kShortestDialSeconds = 2;
// An Acceptor drops a caller that is slow to speak, or that comes amid a flood.
constexpr int kDialAttempts = 3;

}  // namespace

Mesh::Mesh(int rank, std::vector<Peer> peers, std::string session, bool share_memory,
           double timeout, GroupState& state)
    : rank_(rank),
      peers_(std::move(peers)),
      session_(std::move(session)),
      share_memory_(share_memory),
      timeout_(timeout > 0 ? std::max(timeout, kShortestDialSeconds) : 0),
      state_(state),
      links_(peers_.size()),
      ready_(peers_.size()) {}

Link* Mesh::dial(int peer) {
  const Address address{peers_[peer].address, peers_[peer].port};
  Dial request{.rank = rank_, .session = session_};
  std::unique_ptr<SharedMemory> memory;
  if (share_memory_ && peers_[peer].machine == peers_[rank_].machine) {
    try {
      request.stamp = random_secret();
      memory = create_link_memory(request.stamp);
      request.memory = memory->name();
    } catch (const Error& problem) {
      note_fallback(peer, problem.what());
    }
  }

  Deadline deadline(timeout_);
  const auto keep_waiting = [&] { return !state_.failed() && !deadline.has_run_out(); };
  for (int attempt = 0; attempt < kDialAttempts && keep_waiting(); ++attempt) {
    Channel channel(connect_to(address, keep_waiting));
    if (!channel.is_open()) {
      const std::string cause = os::last_error().message();
      throw LinkLost{peer, fmt::format("cannot connect to {}: {}", address.to_string(), cause)};
    }
    channel.send(request);
    const auto answer = channel.await(keep_waiting);
    const auto accept = answer ? answer->as<Accept>() : std::nullopt;
    if (!accept) continue;
    if (memory && accept->memory_problem.empty()) {
      memory->withdraw_name();
      return install(peer, make_shm_link(rank_, peer, channel.release(), std::move(memory)));
    }
    if (memory) note_fallback(peer, printable(accept->memory_problem));
    return install(peer, make_tcp_link(peer, channel.release(), state_.traffic_with(peer)));
  }
  throw LinkLost{peer, fmt::format("{} does not answer as that rank", address.to_string())};
}

void Mesh::answer(Incoming& incoming) {
  const auto request = incoming.greeting.as<Dial>();
  if (!request || !same_secret(request->session, session_)) return;
  const int peer = request->rank;
  if (peer <= rank_ || peer >= std::ssize(peers_) || links_[peer]) return;

  Accept accept;
  std::unique_ptr<SharedMemory> memory;
  try {
    if (!request->memory.empty()) memory = open_link_memory(request->memory, request->stamp);
  } catch (const Error& problem) {
    accept.memory_problem = problem.what();
  }
  incoming.channel.send(accept);
  Handle socket = incoming.channel.release();
  install(peer, memory ? make_shm_link(rank_, peer, std::move(socket), std::move(memory))
                       : make_tcp_link(peer, std::move(socket), state_.traffic_with(peer)));
  state_.queue_waker().wake();
}

bool Mesh::has_gone_unlinked(int peer) const {
  if (peer < rank_ || links_[peer]) return false;  // Dialing a lower rank tells as much.
  const Address address{peers_[peer].address, peers_[peer].port};
  return !connect_to(address, [] { return false; }) &&
         os::last_error() == std::errc::connection_refused;
}

Link* Mesh::install(int peer, std::unique_ptr<Link> link) {
  links_[peer] = std::move(link);
  ready_[peer].store(links_[peer].get(), std::memory_order_release);
  return links_[peer].get();
}

void Mesh::note_fallback(int peer, const std::string& problem) {
  if (std::exchange(told_of_fallback_, true)) return;
  log_notice(fmt::format(
      "rank {} has no shared memory with rank {} ({}), so they use TCP: slower, same results",
      rank_, peer, problem));
}

}  // namespace lockstep::dist::detail
