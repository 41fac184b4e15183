#pragma once

#include "lockstep/dist/rendezvous/address_store.h"
#include "lockstep/dist/wire/acceptor.h"

// Rendezvous takes two round trips to rank 0. In the first, each rank joins, and learns whether the
// job spans machines. In the second it says where it listens, and learns the same of all others.
namespace lockstep::dist::detail {

// What rendezvous leaves for the monitor and the links.
struct Meeting {
  Join credentials;
  std::string session;
  std::vector<Peer> peers;
  // By rank, on rank 0. Any other rank has just the one to rank 0.
  std::vector<Channel> channels;
  Gate gate;
};

Meeting meet(const Settings& settings);

// ---- Shared by its two sides

// What rank 0 puts on a noticeboard.
struct Posting {
  std::string nonce, machine;
  std::string loopback;  // For ranks on its machine.
  int32_t loopback_port = 0;
  std::vector<std::string> hosts;  // For the others; empty while it listens on loopback only.
  int32_t port = 0;
  auto fields() { return std::tie(nonce, machine, loopback, loopback_port, hosts, port); }
};

struct Rendezvous {
  const Settings& settings;
  Venue venue;
  Patience patience;
  std::unique_ptr<Noticeboard> board;  // Null if the venue is an address.
  Peer self;
  Meeting meeting;

  bool is_known_to_be_local() const { return settings.local_world_size == settings.world_size; }
  // The venue's address, if no resolver is needed to know it.
  std::optional<Address> fixed_address() const;
  // Opens the port that takes dials, and notes it in `self`. `route` is this rank's end of its
  // connection to rank 0, or on rank 0 where it listens.
  void listen_for_dials(const Address& route, bool spans_machines);
};

void host_rendezvous(Rendezvous& rendezvous);
void join_rendezvous(Rendezvous& rendezvous);

}  // namespace lockstep::dist::detail
