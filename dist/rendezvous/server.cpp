// Rank 0's side of rendezvous.
#include <algorithm>
#include <cerrno>

#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/rendezvous.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

constexpr size_t kMostPostedHosts = 32;

// Our launcher reserves the port by handing rank 0 a socket that is bound to it.
Fd inherited_listener(int port) {
  const auto descriptor = parse_integer(environment("LOCKSTEP_LISTEN_FD"));
  if (!descriptor || *descriptor < 0 || *descriptor > INT32_MAX) return Fd();
  const auto socket = static_cast<int>(*descriptor);
  return Address::local_end_of(socket).port() == port ? listen_on_inherited(socket) : Fd();
}

class Host {
 public:
  explicit Host(Rendezvous& rendezvous)
      : rendezvous_(rendezvous),
        meeting_(rendezvous.meeting),
        machines_(rendezvous.settings.world_size, rendezvous.self.machine) {
    meeting_.channels.resize(machines_.size());
  }

  void run() {
    rendezvous_.board ? open_and_post() : open_at_address();
    try {
      admit_ranks();
      exchange_rosters();
    } catch (const Error& error) {
      for (Channel& channel : meeting_.channels) channel.send(Failure{error.what()});
      throw;
    }
  }

 private:
  Address keep_listener(Fd listener, const Address& asked) {
    const std::string cause = system_error_text();
    if (!listener && errno == EADDRINUSE) {
      fail(
          "rank 0 cannot listen on {}: port {} is already in use, perhaps by another job or "
          "another rank 0. Choose another MASTER_PORT, or let `lockstep run` find a free one",
          asked.to_string(), asked.port());
    }
    LOCKSTEP_REQUIRE(listener, "rank 0 cannot listen on {}: {}", asked.to_string(), cause);
    address_ = Address::local_end_of(listener.get());
    meeting_.gate.add(std::move(listener));
    return address_;
  }

  // A host name may mean another address here than it does elsewhere, and an address that is not
  // ours may be forwarded to us: both call for listening on every interface.
  void open_at_address() {
    const int port = rendezvous_.venue.port;
    std::optional<Address> address = rendezvous_.fixed_address();
    Fd listener = inherited_listener(port);
    if (!listener && address) listener = listen_on(*address);
    if (!listener && (!address || errno == EADDRNOTAVAIL)) {
      address = Address::any(port);
      listener = listen_on(*address);
    }
    keep_listener(std::move(listener), address.value_or(Address()));
    if (!address_.is_loopback() && rendezvous_.settings.token.empty()) {
      log_notice(
          fmt::format("rank 0 listens on {} without a token, so whoever can reach that port could "
                      "join the job. "
                      "Set LOCKSTEP_TOKEN to the same secret on every machine",
                      address_.to_string()));
    }
  }

  void open_and_post() {
    const Address asked = Address::loopback(0), local = keep_listener(listen_on(asked), asked);
    meeting_.credentials.nonce = random_secret();
    posting_ = {meeting_.credentials.nonce, rendezvous_.self.machine, local.host(), local.port()};
    if (!rendezvous_.is_known_to_be_local() && !rendezvous_.board->takes_requests()) {
      open_to_other_machines();
    }
    rendezvous_.board->post(encode(posting_));
  }

  void open_to_other_machines() {
    const Address asked = Address::any(0);
    posting_.port = keep_listener(listen_on(asked), asked).port();
    posting_.hosts = interface_hosts();
    posting_.hosts.resize(std::min(posting_.hosts.size(), kMostPostedHosts));
  }

  std::vector<int> missing_ranks() const {
    std::vector<int> missing;
    for (int rank = 1; rank < std::ssize(machines_); ++rank) {
      if (!meeting_.channels[rank].is_open()) missing.push_back(rank);
    }
    return missing;
  }

  std::string place() const {
    return rendezvous_.board ? "through " + rendezvous_.board->name()
                             : "at " + address_.to_string();
  }

  void admit_ranks() {
    Patience& patience = rendezvous_.patience;
    for (auto missing = missing_ranks(); !missing.empty(); missing = missing_ranks()) {
      if (patience.has_run_out()) {
        fail(
            "{} did not arrive {} within {:g} s, so only {} of {} ranks met. Check that every rank "
            "was started, with the same address, port and token. LOCKSTEP_RENDEZVOUS_TIMEOUT sets "
            "this limit",
            name_ranks(missing), place(), patience.limit(), machines_.size() - missing.size(),
            machines_.size());
      }
      if (patience.is_notice_due()) {
        log_notice(
            fmt::format("rank 0 is waiting for {} to arrive {}", name_ranks(missing), place()));
      }
      if (rendezvous_.board && posting_.port == 0 &&
          rendezvous_.board->outside_access_requested()) {
        open_to_other_machines();
        rendezvous_.board->post(encode(posting_));
      }
      serve_gate();
    }
  }

  void serve_gate() {
    poller_.clear();
    meeting_.gate.watch_with(poller_);
    for (const Channel& channel : meeting_.channels) channel.watch_with(poller_);
    poller_.wait();
    // Reading shows who has hung up. Such a rank counts as missing again, and may come back.
    for (Channel& channel : meeting_.channels) {
      if (poller_.ready(channel.socket())) channel.receive();
    }
    for (Gate::Visitor& visitor : meeting_.gate.admit(poller_)) {
      const auto join = screen_join(visitor, meeting_.credentials);
      if (!join) continue;
      Channel& seat = meeting_.channels[join->rank];
      seat.receive();
      if (seat.is_open()) {
        refuse_taken_rank(visitor, join->rank);
        continue;
      }
      seat = std::move(visitor.channel);
      seat.raise_limit();
      seat.send(Accept{});
      machines_[join->rank] = join->machine;
    }
  }

  void exchange_rosters() {
    const bool spans_machines =
        std::count(machines_.begin(), machines_.end(), machines_[0]) < std::ssize(machines_);
    meeting_.session = random_secret();
    for (Channel& channel : meeting_.channels)
      channel.send(Welcome{meeting_.session, spans_machines});
    rendezvous_.listen_for_dials(address_, spans_machines);

    meeting_.peers = {rendezvous_.self};
    for (int rank = 1; rank < std::ssize(machines_); ++rank)
      meeting_.peers.push_back(hear_from(rank));
    const Roster roster{meeting_.peers};
    for (Channel& channel : meeting_.channels) channel.send(roster);
  }

  // The rank has nothing slow to do at this point, so the ordinary timeout applies.
  Peer hear_from(int rank) {
    Patience patience(rendezvous_.settings.timeout);
    Channel& channel = meeting_.channels[rank];
    const auto packet = channel.await([&] { return !patience.has_run_out(); });
    if (auto peer = packet ? packet->as<Peer>() : std::nullopt) return std::move(*peer);
    launcher::note_peer_failure();
    fail("rank {} arrived, but {} before the ranks had met. Its own output may say why", rank,
         channel.is_open() ? "gave no sign of life" : "died");
  }

  Rendezvous& rendezvous_;
  Meeting& meeting_;
  std::vector<std::string> machines_;  // By rank.
  Address address_;
  Posting posting_;
  Poller poller_;
};

}  // namespace

void host_rendezvous(Rendezvous& rendezvous) { Host(rendezvous).run(); }

}  // namespace lockstep::dist::detail
