#include "lockstep/dist/elastic/membership.h"

#include <algorithm>

#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/gpu.h"

namespace lockstep::dist::detail {
namespace {

Participant describe_participant(const Handle& listener, int rank) {
  return {random_secret(),
          machine_identity(),
          host_name(),
          process_id(),
          Address::local_end_of(listener).port,
          rank};
}

// A job of one rank had no rendezvous, so nothing listens yet where its user expects.
Handle listen_as_lone_master(const Settings& settings) {
  if (settings.init_method == "env://" && environment("MASTER_PORT").empty()) return Handle();
  const InitMethod method = choose_init_method(settings);
  if (method.kind != InitMethod::Kind::address) return Handle();
  if (Address::resolve(method.host, method.port).empty())
    fail<InputError>("the job's address, {}, is unknown", printable(method.host));
  Handle listener = open_meeting_port(numeric_address(method), method.port);
  LOCKSTEP_REQUIRE(listener, "cannot listen on port {} for ranks that join: {}", method.port,
                   os::last_error().message());
  return listener;
}

}  // namespace

Membership::Membership(const ProcessGroup& group, const std::map<std::string, std::string>& terms)
    : handle_(group), group_(group_of(group)) {
  const Settings& settings = group.info().settings;
  if (group.world_size() > kMostElasticRanks) {
    fail<InputError>("an elastic job may have {} ranks, but this one has {}", kMostElasticRanks,
                     group.world_size());
  }
  std::vector<std::string> lines{"device: " + std::string(to_string(group.device())),
                                 "collectives: " + group_.peers()[0].choices};
  for (const auto& [name, value] : terms) lines.push_back(fmt::format("{}: {}", name, value));
  if (settings.join.empty() && group.world_size() < settings.min_ranks) {
    fail<InputError>("--min-ranks is {}, but the job starts with {}", settings.min_ranks,
                     group.world_size());
  }
  settings.join.empty() ? open_door(lines) : open_door_as_newcomer(lines);
}

Membership::~Membership() {
  group_.before_call = nullptr;
  group_.trust_results(false);
}

void Membership::open_door(const std::vector<std::string>& terms) {
  const Settings& settings = handle_.info().settings;
  if (settings.world_size == 1 && !group_.master_listener && handle_.info().generation == 0)
    group_.master_listener = listen_as_lone_master(settings);
  Acceptor acceptor;
  if (const Handle& master = group_.master_listener) {
    master_ = Address::local_end_of(master);
    acceptor.add(inherited_socket(master.number(), master_->port));
  }
  const bool is_public =
      handle_.info().local_world_size < settings.world_size || (master_ && !master_->is_loopback());
  Charter charter = gather_values(handle_, Charter{random_secret(), is_public}).front();
  charter.terms = terms;

  Handle listener = open_port(charter.is_public != 0);
  const Participant self = describe_participant(listener, settings.rank);
  acceptor.add(std::move(listener));
  generation_ = {0, charter.secret, gather_values(handle_, self)};
  prefer_first_machine(generation_.members);
  Presence known{{{generation_}}};
  for (const Peer& peer : group_.peers()) {
    if (peer.machine != self.machine) known.routes.push_back({peer.machine, peer.address});
  }
  door_.emplace(self, std::move(charter), settings, std::move(acceptor), known);
  note_recovery({});
}

void Membership::open_door_as_newcomer(const std::vector<std::string>& terms) {
  const Settings& settings = handle_.info().settings;
  Invitation invitation = knock(settings, terms);
  Handle listener = open_port(invitation.charter.is_public != 0);
  const Participant self = describe_participant(listener, 0);
  Acceptor acceptor;
  acceptor.add(std::move(listener));
  door_.emplace(self, std::move(invitation.charter), settings, std::move(acceptor),
                invitation.presence);
}

std::string Membership::join_address() const {
  if (handle_.info().settings.token.empty()) return "";
  Address address = master_.value_or(Address{"", door_->self.port});
  if (!door_->charter.is_public) {
    address.host = Address::loopback(0).host;
  } else if (!master_ || master_->host == Address::any(0).host) {
    address.host = door_->self.host;
    for (const Route& route : door_->presence().routes) {
      if (route.machine == door_->self.machine) address.host = route.host;
    }
  }
  constexpr std::string_view kMappedPrefix = "::ffff:";  // IPv4, as a socket of both kinds has it.
  if (address.host.starts_with(kMappedPrefix)) address.host.erase(0, kMappedPrefix.size());
  return "tcp://" + address.to_string();
}

bool Membership::has_lost_rank() const {
  const std::optional<Failure> failure = group_.failure();
  return failure && failure->is_loss();
}

// Returns how long a silent member is waited for. After a silence, it has had its timeout already.
double Membership::study_failure() {
  const Settings& settings = handle_.info().settings;
  const std::optional<Failure> failure = group_.failure();
  if (!failure) return settings.timeout;
  // Both ends of a dead link are alive, and small packets may even pass, so the later one goes.
  if (failure->other_end >= 0) {
    const int leaver = std::max(failure->culprit, failure->other_end);
    for (const Participant& member : generation_.members) {
      if (member.rank != leaver) continue;
      fates_[member.id] =
          fmt::format("lost its link to rank {}", std::min(failure->culprit, failure->other_end));
    }
    LOCKSTEP_REQUIRE(leaver != settings.rank, "{}\nThe job goes on without this rank",
                     failure->text);
  }
  return failure->loss == Failure::kSilence ? std::min(settings.timeout, kRollCallPatience)
                                            : settings.timeout;
}

Settings Membership::settings_for(const Connections& connections) const {
  Settings next = handle_.info().settings;
  next.rank = connections.credentials.rank;
  next.world_size = connections.credentials.world_size;
  next.local_rank = next.local_world_size = std::nullopt;
  // Each process keeps its device. The cores are shared out anew, unless the program has chosen.
  next.device = handle_.device();
  if (next.device == Device::cuda) next.devices.assign(next.world_size, *gpu::selected());
  if (num_threads() != group_.threads_given()) next.threads = num_threads();
  return next;
}

void Membership::regroup(bool is_newcomer) {
  Formation formation;
  try {
    const double patience = study_failure();
    group_.dissolve();
    formation = find_generation(*door_, handle_.info().settings, is_newcomer, patience, fates_);
  } catch (const Error&) {
    if (!is_newcomer) note_peer_failure();
    group_.dissolve();
    throw;
  }
  generation_ = std::move(formation.generation);
  const Settings next = settings_for(formation.connections);
  group_.form(next, std::move(formation.connections), generation_.number);
}

void Membership::establish() {
  std::vector<int> dropped;
  for (const Participant& who : door_->presence().lineage.candidates()) {
    if (who.machine == door_->self.machine && generation_.find(who.id) == nullptr)
      dropped.push_back(who.pid);
  }
  door_->learn({{{generation_}}});
  note_recovery(dropped);
}

void Membership::drop_out(const std::string& reason) {
  group_.break_up(fmt::format("rank {} {}", handle_.rank(), reason));
}

}  // namespace lockstep::dist::detail
