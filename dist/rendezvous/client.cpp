// The side of rendezvous of every rank but 0.
#include <algorithm>

#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/rendezvous.h"
#include "lockstep/dist/rendezvous/withdrawal.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

// An address that swallows packets must not keep the next one from being tried.
constexpr double kConnectSeconds = 2;
// Rank 0 knows who is missing, so it should be the first to give up.
constexpr double kCoordinatorGraceSeconds = 5;
constexpr double kHeadStartSeconds = 0.5;
constexpr size_t kOtherHostsAtOnce = 8;

class RendezvousClient : Rendezvous {
 public:
  using Rendezvous::Rendezvous;

  Connections run() {
    while (!try_to_join()) {
      require_time_left();
      deadline.back_off();
    }
    channel_.raise_limit();
    const double limit = deadline.limit();
    const auto welcome = expect<Welcome>(limit > 0 ? limit + kCoordinatorGraceSeconds : 0);
    const Handle& socket = channel_.socket();
    const std::string coordinator = Address::remote_end_of(socket).host;
    listen_for_dials(Address::local_end_of(socket), welcome.spans_machines != 0);
    channel_.send(self);

    const double timeout = settings.timeout;
    connections.peers = expect<Roster>(timeout > 0 ? timeout + kCoordinatorGraceSeconds : 0).peers;
    LOCKSTEP_REQUIRE(std::ssize(connections.peers) == settings.world_size,
                     "rank 0 sent a list of {} ranks to a job of {}", connections.peers.size(),
                     settings.world_size);
    for (Peer& peer : connections.peers) {
      if (peer.address.empty()) peer.address = coordinator;
    }
    connections.session = welcome.session;
    connections.channels.push_back(std::move(channel_));
    return std::move(connections);
  }

 private:
  std::string place() const {
    return store ? "through " + store->name()
                 : fmt::format("at {} port {}", printable(method.host), method.port);
  }

  void require_time_left() {
    if (deadline.has_run_out()) {
      note_peer_failure("rank 0");
      fail(
          "rank {} did not find rank 0 {} within {:g} s: {}. Check that rank 0 was started, with "
          "the same address and port. LOCKSTEP_RENDEZVOUS_TIMEOUT sets this limit",
          settings.rank, place(), deadline.limit(), obstacle_);
    }
    if (deadline.is_notice_due()) {
      log_notice(fmt::format("rank {} is waiting for rank 0 {}: {}{}", settings.rank, place(),
                             obstacle_, method.advice));
    }
  }

  std::vector<Address> named_addresses() {
    if (const auto fixed = fixed_address()) return {*fixed};
    obstacle_ = "that host name is unknown";
    std::vector<Address> addresses = Address::resolve(method.host, method.port);
    // The first host is by far the likeliest, so it gets a head start.
    const std::vector<std::string>& others = method.other_hosts;
    if (deadline.elapsed() < kHeadStartSeconds) return addresses;
    for (size_t i = 0; i < std::min(others.size(), kOtherHostsAtOnce); ++i) {
      for (const Address& address :
           Address::resolve(others[hosts_tried_++ % others.size()], method.port))
        addresses.push_back(address);
    }
    return addresses;
  }

  std::vector<Address> published_addresses() {
    const auto published = decode<PublishedAddress>(store->read());
    obstacle_ = "it has published no address that this machine can use";
    if (!published) return {};
    connections.credentials.nonce = published->nonce;

    if (published->machine == self.machine) return {published->loopback};
    std::vector<Address> addresses;
    if (published->port == 0) {
      store->request_outside_access();
    } else if (!method.host.empty()) {
      // The way to torchrun's store is most likely the way to rank 0.
      addresses = Address::resolve(method.host, published->port);
    }
    for (const std::string& host : published->hosts) addresses.push_back({host, published->port});
    return addresses;
  }

  bool is_still_published() {
    const auto published = decode<PublishedAddress>(store->read());
    return published && published->nonce == connections.credentials.nonce;
  }

  bool try_to_join() {
    for (const Address& address : store ? published_addresses() : named_addresses()) {
      if (knock_at(address)) return true;
    }
    return false;
  }

  bool knock_at(const Address& address) {
    const double give_up = deadline.elapsed() + kConnectSeconds;
    channel_ = Channel(connect_to(address, [&] { return deadline.elapsed() < give_up; }));
    if (!channel_.is_open()) {
      const std::string cause = os::last_error().message();
      obstacle_ = fmt::format("{}: {}", printable(address.to_string()), cause);
      return false;
    }
    obstacle_ =
        fmt::format("what listens on {} does not answer as this job's rank 0", address.to_string());
    channel_.send(connections.credentials);
    // An old published address, or a host that is only a guess, may lead to something that never
    // answers.
    const auto answer = channel_.await([&] {
      require_time_left();
      if (!method.other_hosts.empty()) return deadline.elapsed() < give_up + kConnectSeconds;
      return !store || is_still_published();
    });
    if (!answer) return false;
    if (const auto news = answer->as<Withdrawal>()) throw_withdrawal(*news);
    if (const auto refusal = answer->as<Refusal>()) {
      note_no_job();
      fail<InputError>("rank {} was refused by rank 0 at {}: {}", settings.rank,
                       address.to_string(), printable(refusal->reason, 1024));
    }
    return answer->as<Accept>().has_value();
  }

  template <class Message>
  Message expect(double seconds) {
    const std::optional<Packet> packet = channel_.await(for_at_most(seconds));
    if (auto message = packet ? packet->as<Message>() : std::nullopt) return std::move(*message);
    if (const auto news = packet ? packet->as<Withdrawal>() : std::nullopt) throw_withdrawal(*news);
    if (const auto failure = packet ? packet->as<Failure>() : std::nullopt) {
      note_peer_failure(failure->culprit < 0 ? "" : name_ranks({failure->culprit}));
      throw Error(printable(failure->text, 4096));
    }
    note_peer_failure("rank 0");
    fail("rank 0 {} before all ranks had met. Its own output may say why",
         channel_.is_open() ? "stopped answering" : "died");
  }

  Channel channel_;
  size_t hosts_tried_ = 0;
  std::string obstacle_;  // Why the last attempt failed.
};

}  // namespace

Connections join_rendezvous(const Settings& settings, MakeStore make_mpi_store) {
  return RendezvousClient(settings, make_mpi_store).run();
}

}  // namespace lockstep::dist::detail
