// Rank 0's side of rendezvous.
#include <algorithm>
#include <set>

#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/rendezvous.h"
#include "lockstep/dist/rendezvous/withdrawal.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

constexpr size_t kMostPublishedHosts = 32;

// Our launcher reserves the port by handing rank 0 a socket that is bound to it.
Handle inherited_listener(int port) {
  const int64_t number = parse_integer(environment("LOCKSTEP_LISTEN_FD")).value_or(-1);
  if (number < 0 || number > INT32_MAX) return Handle();
  return listen_on(inherited_socket(static_cast<int>(number), port));
}

class RendezvousServer : Rendezvous {
 public:
  using Rendezvous::Rendezvous;

  Connections run() {
    connections.channels.resize(machines_.size());
    store ? open_and_publish() : open_at_address();
    connections.has_master_port = !store;
    try {
      admit_ranks();
      exchange_rosters();
    } catch (const Error& error) {
      for (Channel& channel : connections.channels) channel.send(Failure{error.what(), culprit_});
      throw;
    }
    return std::move(connections);
  }

 private:
  Address keep_listener(Handle listener, const Address& asked) {
    const std::error_code cause = os::last_error();
    if (!listener && cause == std::errc::address_in_use) {
      fail(
          "rank 0 cannot listen on {}: port {} is already in use, perhaps by another job or "
          "another rank 0. Choose another MASTER_PORT, or let `lockstep run` find a free one",
          asked.to_string(), asked.port);
    }
    LOCKSTEP_REQUIRE(listener, "rank 0 cannot listen on {}: {}", asked.to_string(),
                     cause.message());
    address_ = Address::local_end_of(listener);
    connections.acceptor.add(std::move(listener));
    return address_;
  }

  Address open_port(const Address& asked) {
    return keep_listener(listen_on(bound_socket(asked)), asked);
  }

  void open_at_address() {
    const int port = method.port;
    const std::optional<Address> address = fixed_address();
    Handle listener = inherited_listener(port);
    if (!listener) listener = open_meeting_port(address, port);
    keep_listener(std::move(listener), address.value_or(Address{method.host, port}));
    if (address && address->host != address_.host &&
        (address_.host == "::" || address_.host == "0.0.0.0")) {
      log_notice(
          fmt::format("{} is not an address of rank 0's machine. In case it is forwarded "
                      "here, rank 0 listens on all interfaces",
                      address->host));
    }
    if (!address_.is_loopback() && settings.token.empty()) {
      log_notice(
          fmt::format("rank 0 listens on {} without a token, so whoever can reach that port could "
                      "join the job. "
                      "Set LOCKSTEP_TOKEN to the same secret on every machine",
                      address_.to_string()));
    }
  }

  void open_and_publish() {
    const Address local = open_port(Address::loopback(0));
    connections.credentials.nonce = random_secret();
    published_ = {connections.credentials.nonce, self.machine, local};
    if (!is_known_to_be_local() && method.kind != InitMethod::Kind::file) open_to_other_machines();
    store->publish(encode(published_));
  }

  void open_to_other_machines() {
    published_.port = open_port(Address::any(0)).port;
    published_.hosts = interface_hosts();
    published_.hosts.resize(std::min(published_.hosts.size(), kMostPublishedHosts));
  }

  std::vector<int> missing_ranks() const {
    std::vector<int> missing;
    for (int rank = 1; rank < std::ssize(machines_); ++rank) {
      if (!connections.channels[rank].is_open()) missing.push_back(rank);
    }
    return missing;
  }

  std::string place() const {
    return store ? "through " + store->name() : "at " + address_.to_string();
  }

  void admit_ranks() {
    for (auto missing = missing_ranks(); !missing.empty(); missing = missing_ranks()) {
      if (deadline.has_run_out()) {
        culprit_ = missing.size() == 1 ? missing[0] : -1;
        note_peer_failure(name_ranks(missing));
        fail(
            "{} did not arrive {} within {:g} s, so only {} of {} ranks met. Check that every rank "
            "was started, with the same address, port and token. LOCKSTEP_RENDEZVOUS_TIMEOUT sets "
            "this limit",
            name_ranks(missing), place(), deadline.limit(), machines_.size() - missing.size(),
            machines_.size());
      }
      if (deadline.is_notice_due()) {
        log_notice(fmt::format("rank 0 is waiting for {} to arrive {}{}", name_ranks(missing),
                               place(), method.advice));
      }
      if (store && published_.port == 0 && store->outside_access_requested()) {
        open_to_other_machines();
        store->publish(encode(published_));
      }
      serve_joins();
      if (!withdrawal_) continue;
      spread_withdrawal(*withdrawal_, connections.credentials, connections.acceptor,
                        std::move(connections.channels), withdrawn_);
      throw_withdrawal(*withdrawal_);
    }
  }

  void serve_joins() {
    poller_.clear();
    connections.acceptor.watch_with(poller_);
    for (const Channel& channel : connections.channels) channel.watch_with(poller_);
    poller_.wait();
    // Reading shows who has hung up. Such a rank counts as missing again, and may come back.
    for (Channel& channel : connections.channels) {
      if (poller_.ready(channel.socket())) channel.receive();
    }
    for (Incoming& incoming : connections.acceptor.admit(poller_)) {
      if (const auto news = screen_withdrawal(incoming, connections.credentials)) heed(*news);
      const auto join = screen_join(incoming, connections.credentials);
      if (!join) continue;
      Channel& seat = connections.channels[join->rank];
      seat.receive();
      if (seat.is_open()) {
        refuse_taken_rank(incoming, join->rank);
        continue;
      }
      seat = std::move(incoming.channel);
      seat.raise_limit();
      seat.send(Accept{});
      machines_[join->rank] = join->machine;
    }
  }

  // Unless the ranks of that machine are here: then its launcher was started twice.
  void heed(const Withdrawal& news) {
    for (int local = 0; local < news.ranks_per_machine; ++local) {
      Channel& seat = connections.channels[news.machine * news.ranks_per_machine + local];
      seat.receive();
      if (seat.is_open()) return;
    }
    if (!withdrawal_) withdrawal_ = news;
    withdrawn_.insert(news.machine);
  }

  void exchange_rosters() {
    const bool spans_machines =
        std::count(machines_.begin(), machines_.end(), machines_[0]) < std::ssize(machines_);
    connections.session = random_secret();
    for (Channel& channel : connections.channels)
      channel.send(Welcome{connections.session, spans_machines});
    listen_for_dials(address_, spans_machines);

    connections.peers = {self};
    for (int rank = 1; rank < std::ssize(machines_); ++rank)
      connections.peers.push_back(hear_from(rank));
    const Roster roster{connections.peers};
    for (Channel& channel : connections.channels) channel.send(roster);
  }

  // The rank has nothing slow to do at this point, so the ordinary timeout applies.
  Peer hear_from(int rank) {
    Channel& channel = connections.channels[rank];
    const auto packet = channel.await(for_at_most(settings.timeout));
    if (auto peer = packet ? packet->as<Peer>() : std::nullopt) return std::move(*peer);
    culprit_ = rank;
    note_peer_failure(name_ranks({rank}));
    fail("rank {} arrived, but {} before the ranks had met. Its own output may say why", rank,
         channel.is_open() ? "gave no sign of life" : "died");
  }

  std::vector<std::string> machines_ = std::vector(settings.world_size,
                                                   self.machine);  // By rank.
  Address address_;
  PublishedAddress published_;
  Poller poller_;
  int culprit_ = -1;
  std::optional<Withdrawal> withdrawal_;  // The first, and all machines that sent one.
  std::set<int> withdrawn_;
};

}  // namespace

Connections serve_rendezvous(const Settings& settings, MakeStore make_mpi_store) {
  return RendezvousServer(settings, make_mpi_store).run();
}

}  // namespace lockstep::dist::detail
