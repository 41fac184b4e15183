#pragma once

#include "lockstep/dist/rendezvous/address_store.h"
#include "lockstep/dist/wire/acceptor.h"

// Rendezvous takes two round trips to rank 0. In the first, each rank joins, and learns whether the
// job spans machines. In the second it says where it listens, and learns the same of all others.
namespace lockstep::dist::detail {

// What rendezvous leaves for the monitor and the links.
struct Connections {
  Join credentials;
  std::string session;
  std::vector<Peer> peers;
  // By rank, on rank 0. Any other rank has just the one to rank 0.
  std::vector<Channel> channels;
  Acceptor acceptor;
  bool has_master_port = false;  // The acceptor's first is the one that the user named.
};

// MPI's store is made only if that is how the ranks meet.
using MakeStore = std::unique_ptr<AddressStore> (*)(const Settings&);
Connections meet(const Settings& settings, MakeStore make_mpi_store);

// ---- Shared by its two sides

// What rank 0 puts in an AddressStore.
struct PublishedAddress {
  std::string nonce, machine;
  Address loopback;                // For ranks on its machine.
  std::vector<std::string> hosts;  // For the others; empty while it listens on loopback only.
  int32_t port = 0;
  auto fields() { return std::tie(nonce, machine, loopback, hosts, port); }
};

// The method's address, if it is a number or a name of loopback.
std::optional<Address> numeric_address(const InitMethod& method);
// Rank 0's listener, or none. A host name may mean another address here than it does elsewhere, and
// an address that is not ours may be forwarded to us: both call for listening on every interface.
Handle open_meeting_port(const std::optional<Address>& address, int port);

struct Rendezvous {
  Rendezvous(const Settings& settings, MakeStore make_mpi_store);

  const Settings& settings;
  const InitMethod method = choose_init_method(settings);
  Deadline deadline{settings.rendezvous_timeout};
  std::unique_ptr<AddressStore> store;  // Null if the method names an address.
  Peer self;
  Connections connections;

  bool is_known_to_be_local() const { return settings.local_world_size == settings.world_size; }
  // The method's address, if no resolver is needed to know it.
  std::optional<Address> fixed_address() const;
  // Throws InputError if the resolver knows none of the method's hosts.
  void require_known_host();
  // Opens the port that takes dials, and notes it in `self`. `route` is this rank's end of its
  // connection to rank 0, or on rank 0 where it listens.
  void listen_for_dials(const Address& route, bool spans_machines);
};

Connections serve_rendezvous(const Settings& settings, MakeStore make_mpi_store);
Connections join_rendezvous(const Settings& settings, MakeStore make_mpi_store);

}  // namespace lockstep::dist::detail
