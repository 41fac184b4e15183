#include "lockstep/dist/rendezvous/rendezvous.h"

#include <algorithm>
#include <cctype>

#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/decisions.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

// A resolver may fail for a moment, and a container's name may come a little after the container.
constexpr double kResolveSeconds = 2;

std::optional<Address> numeric_address(const InitMethod& method) {
  if (!method.other_hosts.empty()) return std::nullopt;
  if (Address::is_numeric(method.host)) return Address{method.host, method.port};
  std::string name = method.host;
  for (char& letter : name)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  for (const char* local : {"localhost", "localhost.", "localhost.localdomain", "ip6-localhost"}) {
    if (name == local) return Address::loopback(method.port);
  }
  return std::nullopt;
}

Handle open_meeting_port(const std::optional<Address>& address, int port) {
  Handle listener = address ? listen_on(bound_socket(*address)) : Handle();
  if (listener ||
      (address && (address->is_loopback() || os::last_error() != std::errc::address_not_available)))
    return listener;
  return listen_on(bound_socket(Address::any(port)));
}

Rendezvous::Rendezvous(const Settings& settings, MakeStore make_mpi_store)
    : settings(settings), self(describe_self(settings)) {
  if (method.kind == InitMethod::Kind::torch_store ||
      (method.kind == InitMethod::Kind::address && !fixed_address()))
    require_known_host();
  if (method.kind == InitMethod::Kind::file) store = make_file_store(method.path);
  if (method.kind == InitMethod::Kind::mpi) store = make_mpi_store(settings);
  if (method.kind == InitMethod::Kind::torch_store) store = make_torch_store(method, deadline);
  connections.credentials = {settings.rank, settings.world_size, settings.token, "",
                             method.job,    self.machine};
}

std::optional<Address> Rendezvous::fixed_address() const {
  const std::optional<Address> address = numeric_address(method);
  return !address && is_known_to_be_local() ? Address::loopback(method.port) : address;
}

void Rendezvous::require_known_host() {
  const auto is_known = [](const std::string& host) { return !Address::resolve(host, 0).empty(); };
  // By the wall clock, since one question to the resolver may take seconds.
  const int64_t start = activity::now_ns();
  while (!is_known(method.host) &&
         std::none_of(method.other_hosts.begin(), method.other_hosts.end(), is_known)) {
    if (1e-9 * static_cast<double>(activity::now_ns() - start) > kResolveSeconds) {
      fail<InputError>(
          "rank 0's host \"{}\" is no address, and no name that this machine knows. Give "
          "MASTER_ADDR, --master-addr or --init-method a name that every machine can resolve, or "
          "the address itself. MASTER_ADDR takes no port",
          printable(method.host));
    }
    std::this_thread::sleep_for(std::chrono::duration<double>(kTickSeconds));
  }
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
  Connections connections =
      settings.world_size == 1
          ? Connections{.peers = {describe_self(settings)}}
          : (settings.rank == 0 ? serve_rendezvous : join_rendezvous)(settings, make_mpi_store);
  note_meeting(settings.timeout, settings.wait_limit);
  return connections;
}

}  // namespace lockstep::dist::detail
