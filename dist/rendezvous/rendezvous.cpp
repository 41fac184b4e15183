#include "lockstep/dist/rendezvous/rendezvous.h"

#include "lockstep/dist/rendezvous/decisions.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

Rendezvous::Rendezvous(const Settings& settings, MakeStore make_mpi_store)
    : settings(settings), self(describe_self(settings)) {
  if (method.kind == InitMethod::Kind::file) store = make_file_store(method.path);
  if (method.kind == InitMethod::Kind::mpi) store = make_mpi_store(settings);
  if (method.kind == InitMethod::Kind::torch_store) store = make_torch_store(method, deadline);
  connections.credentials = {settings.rank, settings.world_size, settings.token, "",
                             method.job,    self.machine};
}

std::optional<Address> Rendezvous::fixed_address() const {
  if (Address::is_numeric(method.host)) return Address{method.host, method.port};
  if (method.host == "localhost" || is_known_to_be_local()) return Address::loopback(method.port);
  return std::nullopt;
}

// The host name may stand for 127.0.1.1, and the first interface may be a bridge that leads
// nowhere. The one address known to work is the one that reached rank 0. If that is loopback, this
// is rank 0's machine, and other machines already know their way to it.
void Rendezvous::listen_for_dials(const Address& route, bool spans_machines) {
  const bool beside_coordinator = route.is_loopback() || settings.rank == 0;
  const Address address = !spans_machines      ? Address::loopback(0)
                          : beside_coordinator ? Address::any(0)
                                               : Address{route.host};
  Handle listener = listen_on(bound_socket(address));
  LOCKSTEP_REQUIRE(listener, "rank {} cannot listen on {}: {}", settings.rank, address.host,
                   os::last_error().message());
  self.address = spans_machines && beside_coordinator ? "" : address.host;
  self.port = Address::local_end_of(listener).port;
  connections.acceptor.add(std::move(listener));
}

Connections meet(const Settings& settings, MakeStore make_mpi_store) {
  if (settings.world_size == 1) return {.peers = {describe_self(settings)}};
  return (settings.rank == 0 ? serve_rendezvous : join_rendezvous)(settings, make_mpi_store);
}

}  // namespace lockstep::dist::detail
