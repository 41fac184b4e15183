// The side of rendezvous of every rank but 0.
#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/rendezvous.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

// An address that swallows packets must not keep the next one from being tried.
constexpr double kConnectSeconds = 2;
// Rank 0 knows who is missing, so it should be the first to give up.
constexpr double kCoordinatorGraceSeconds = 5;

class Guest {
 public:
  explicit Guest(Rendezvous& rendezvous)
      : rendezvous_(rendezvous),
        meeting_(rendezvous.meeting),
        patience_(rendezvous.patience),
        rank_(rendezvous.settings.rank) {}

  void run() {
    while (!try_to_join()) {
      require_patience();
      patience_.back_off();
    }
    channel_.raise_limit();
    const double limit = patience_.limit();
    const auto welcome = expect<Welcome>(limit > 0 ? limit + kCoordinatorGraceSeconds : 0);
    const int socket = channel_.socket().get();
    const std::string coordinator = Address::remote_end_of(socket).host();
    rendezvous_.listen_for_dials(Address::local_end_of(socket), welcome.spans_machines != 0);
    channel_.send(rendezvous_.self);

    const double timeout = rendezvous_.settings.timeout;
    meeting_.peers = expect<Roster>(timeout > 0 ? timeout + kCoordinatorGraceSeconds : 0).peers;
    LOCKSTEP_REQUIRE(std::ssize(meeting_.peers) == rendezvous_.settings.world_size,
                     "rank 0 sent a list of {} ranks to a job of {}", meeting_.peers.size(),
                     rendezvous_.settings.world_size);
    for (Peer& peer : meeting_.peers) {
      if (peer.address.empty()) peer.address = coordinator;
    }
    meeting_.session = welcome.session;
    meeting_.channels.push_back(std::move(channel_));
  }

 private:
  std::string place() const {
    const Venue& venue = rendezvous_.venue;
    return rendezvous_.board ? "through " + rendezvous_.board->name()
                             : fmt::format("at {} port {}", printable(venue.host), venue.port);
  }

  void require_patience() {
    if (patience_.has_run_out()) {
      fail(
          "rank {} did not find rank 0 {} within {:g} s: {}. Check that rank 0 was started, with "
          "the same address and port. LOCKSTEP_RENDEZVOUS_TIMEOUT sets this limit",
          rank_, place(), patience_.limit(), obstacle_);
    }
    if (patience_.is_notice_due()) {
      log_notice(fmt::format("rank {} is waiting for rank 0 {}: {}", rank_, place(), obstacle_));
    }
  }

  std::vector<Address> venue_addresses() {
    if (const auto fixed = rendezvous_.fixed_address()) return {*fixed};
    obstacle_ = "that host name is unknown";
    return Address::resolve(rendezvous_.venue.host, rendezvous_.venue.port);
  }

  std::vector<Address> posted_addresses() {
    const auto posting = decode<Posting>(rendezvous_.board->read());
    obstacle_ = "it has posted no address that this machine can use";
    if (!posting) return {};
    meeting_.credentials.nonce = posting->nonce;

    std::vector<Address> addresses;
    const auto add = [&](const std::string& host, int port) {
      if (const auto address = Address::parse(host, port)) addresses.push_back(*address);
    };
    if (posting->machine == rendezvous_.self.machine) {
      add(posting->loopback, posting->loopback_port);
    } else if (posting->port == 0) {
      rendezvous_.board->request_outside_access();
    } else {
      // The way to torchrun's store is most likely the way to rank 0.
      if (!rendezvous_.venue.host.empty())
        addresses = Address::resolve(rendezvous_.venue.host, posting->port);
      for (const std::string& host : posting->hosts) add(host, posting->port);
    }
    return addresses;
  }

  bool posting_still_stands() {
    const auto posting = decode<Posting>(rendezvous_.board->read());
    return posting && posting->nonce == meeting_.credentials.nonce;
  }

  bool try_to_join() {
    for (const Address& address : rendezvous_.board ? posted_addresses() : venue_addresses()) {
      if (knock_at(address)) return true;
    }
    return false;
  }

  bool knock_at(const Address& address) {
    const double give_up = patience_.elapsed() + kConnectSeconds;
    channel_ = Channel(connect_to(address, [&] { return patience_.elapsed() < give_up; }));
    if (!channel_.is_open()) {
      const std::string cause = system_error_text();
      obstacle_ = fmt::format("{}: {}", address.to_string(), cause);
      return false;
    }
    obstacle_ =
        fmt::format("what listens on {} does not answer as this job's rank 0", address.to_string());
    channel_.send(meeting_.credentials);
    // The address of an old posting may by now belong to something that never answers.
    const auto answer = channel_.await([&] {
      require_patience();
      return !rendezvous_.board || posting_still_stands();
    });
    if (!answer) return false;
    if (const auto refusal = answer->as<Refusal>()) {
      fail<InputError>("rank {} was refused by rank 0 at {}: {}", rank_, address.to_string(),
                       printable(refusal->reason, 1024));
    }
    return answer->as<Accept>().has_value();
  }

  template <class Message>
  Message expect(double seconds) {
    Patience patience(seconds);
    const std::optional<Packet> packet = channel_.await([&] { return !patience.has_run_out(); });
    if (auto message = packet ? packet->as<Message>() : std::nullopt) return std::move(*message);
    launcher::note_peer_failure();
    if (const auto failure = packet ? packet->as<Failure>() : std::nullopt) {
      throw Error(printable(failure->text, 4096));
    }
    fail("rank 0 {} before all ranks had met. Its own output may say why",
         channel_.is_open() ? "stopped answering" : "died");
  }

  Rendezvous& rendezvous_;
  Meeting& meeting_;
  Patience& patience_;
  const int rank_;
  Channel channel_;
  std::string obstacle_;  // Why the last attempt failed.
};

}  // namespace

void join_rendezvous(Rendezvous& rendezvous) { Guest(rendezvous).run(); }

}  // namespace lockstep::dist::detail
