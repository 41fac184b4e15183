// A newcomer's first step: it shows the token, and learns who the members are.
#include <algorithm>

#include "lockstep/dist/elastic/membership.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

constexpr double kKnockConnectSeconds = 2;

void require_same_terms(const std::vector<std::string>& own, const std::vector<std::string>& job) {
  std::string differences;
  const auto list = [&](const char* side, const auto& terms, const auto& others) {
    for (const std::string& term : terms) {
      if (std::find(others.begin(), others.end(), term) == others.end())
        differences += fmt::format("\n  {} {}", side, printable(term, 1000));
    }
  };
  list("the job has     ", job, own);
  list("this process has", own, job);
  if (differences.empty()) return;
  fail<InputError>(
      "cannot join, since this process was set up for another run:{}\nGive it the "
      "job's own command and data, with --join added",
      differences);
}

}  // namespace

Invitation knock(const Settings& settings, const std::vector<std::string>& terms) {
  const InitMethod target = *parse_init_method(settings.join);
  Deadline deadline(settings.rendezvous_timeout);
  std::string obstacle;
  const KeepWaiting keep_waiting = [&] {
    LOCKSTEP_REQUIRE(!deadline.has_run_out(),
                     "found no job to join at {} within {:g} s: {}. Use the address that the job "
                     "printed last. LOCKSTEP_RENDEZVOUS_TIMEOUT sets this limit",
                     printable(settings.join), deadline.limit(), obstacle);
    if (deadline.is_notice_due())
      log_notice(fmt::format("waiting for the job at {}: {}", printable(settings.join), obstacle));
    return true;
  };
  const std::vector<Address> addresses = Address::resolve(target.host, target.port);
  if (addresses.empty())
    fail<InputError>("cannot join {}: that host name is unknown", printable(settings.join));

  for (; keep_waiting(); deadline.back_off()) {
    for (const Address& address : addresses) {
      Channel channel(connect_to(address, for_at_most(kKnockConnectSeconds)));
      obstacle = channel.is_open() ? "what listens there does not answer as a job that is training"
                                   : os::last_error().message();
      channel.raise_limit();
      channel.send(Knock{settings.token});
      const auto answer = channel.await(keep_waiting);
      if (const auto refusal = answer ? answer->as<Refusal>() : std::nullopt) {
        fail<InputError>("this process was refused by the job at {}: {}", address.to_string(),
                         printable(refusal->reason, 1024));
      }
      auto invitation = answer ? answer->as<Invitation>() : std::nullopt;
      if (!invitation) continue;
      require_same_terms(terms, invitation->charter.terms);
      auto& routes = invitation->presence.routes;
      if (!address.is_loopback())
        routes.insert(routes.begin(), {invitation->machine, address.host});
      return std::move(*invitation);
    }
  }
  return {};
}

}  // namespace lockstep::dist::detail
