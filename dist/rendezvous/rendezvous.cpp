#include "lockstep/dist/rendezvous/rendezvous.h"

#include "lockstep/dist/backends/mpi.h"
#include "lockstep/dist/rendezvous/decisions.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

std::optional<Address> Rendezvous::fixed_address() const {
  if (auto numeric = Address::parse(venue.host, venue.port)) return numeric;
  if (venue.host == "localhost" || is_known_to_be_local()) return Address::loopback(venue.port);
  return std::nullopt;
}

// The host name may stand for 127.0.1.1, and the first interface may be a bridge that leads
// nowhere. The one address known to work is the one that reached rank 0. If that is loopback, this
// is rank 0's machine, and other machines already know their way to it.
void Rendezvous::listen_for_dials(const Address& route, bool spans_machines) {
  const bool beside_coordinator = route.is_loopback() || settings.rank == 0;
  const Address address = !spans_machines      ? Address::loopback(0)
                          : beside_coordinator ? Address::any(0)
                                               : *Address::parse(route.host(), 0);
  Fd listener = listen_on(address);
  LOCKSTEP_REQUIRE(listener, "rank {} cannot listen on {}: {}", settings.rank, address.host(),
                   system_error_text());
  self.address = spans_machines && beside_coordinator ? "" : address.host();
  self.port = Address::local_end_of(listener.get()).port();
  meeting.gate.add(std::move(listener));
}

Meeting meet(const Settings& settings) {
  if (settings.world_size == 1) return {.peers = {describe_self(settings)}};

  Rendezvous rendezvous{settings, choose_venue(settings), Patience(settings.rendezvous_timeout)};
  const Venue& venue = rendezvous.venue;
  if (venue.kind == Venue::Kind::file) rendezvous.board = make_file_board(venue.path);
  if (venue.kind == Venue::Kind::mpi) rendezvous.board = make_mpi_board(settings);
  if (venue.kind == Venue::Kind::torch_store) {
    rendezvous.board = make_torch_store_board(venue, rendezvous.patience);
  }
  rendezvous.self = describe_self(settings);
  rendezvous.meeting.credentials = {.rank = settings.rank,
                                    .world_size = settings.world_size,
                                    .token = settings.token,
                                    .job = venue.job,
                                    .machine = rendezvous.self.machine};
  settings.rank == 0 ? host_rendezvous(rendezvous) : join_rendezvous(rendezvous);
  return std::move(rendezvous.meeting);
}

}  // namespace lockstep::dist::detail
