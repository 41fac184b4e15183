#include "lockstep/dist/elastic/search.h"

#include <algorithm>

#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/signals.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/decisions.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

constexpr double kRedialSeconds = 0.01;
constexpr const char* kHowToRejoin = "To take part again, start it with --join";

std::string name_process(const Participant& who) {
  return fmt::format("pid {} on {}", who.pid, printable(who.host));
}

bool has_given_up_on(const Presence& presence, const std::string& id) {
  return std::find(presence.unheard.begin(), presence.unheard.end(), id) != presence.unheard.end();
}

class Search {
 public:
  Search(Door& door, const Settings& settings, bool is_newcomer, double patience, Fates& fates)
      : door_(door),
        settings_(settings),
        is_newcomer_(is_newcomer),
        patience_(patience),
        fates_(fates) {
    peer_.port = Address::local_end_of(dial_listener_).port;
  }
  ~Search() { door_.set_unheard({}); }

  Formation run() {
    while (true) {
      const Lineage lineage = door_.presence().lineage;
      LOCKSTEP_REQUIRE(is_newcomer_ || lineage.includes(self_.id),
                       "the job went on without this process, which was frozen or cut off for too "
                       "long. {}",
                       kHowToRejoin);
      std::vector<Participant> order = lineage.candidates();
      call(order);
      if (auto formation = read_contacts()) return std::move(*formation);
      if (std::exchange(has_learned_, false)) continue;

      std::erase_if(order, [&](const Participant& who) { return !is_present(who.id); });
      const auto has_answered = [&](const Participant& who) {
        return who.id == self_.id || contacts_[who.id].has_answered;
      };
      LOCKSTEP_REQUIRE(!is_newcomer_ || (!order.empty() && order[0].id != self_.id),
                       "the job ended, or was cut off, before this process had received its state");
      if (std::all_of(order.begin(), order.end(), has_answered)) {
        follow(order[0].id);
        if (order[0].id == self_.id) {
          if (auto formation = lead(lineage, order)) return std::move(*formation);
        }
      }
      sleep(order[0]);
    }
  }

 private:
  struct Contact {
    Channel channel;
    double last_heard = 0;
    bool has_answered = false;
  };

  bool is_present(const std::string& id) const {
    return !dead_.contains(id) && !unheard_.contains(id);
  }

  void give_up_on(const std::string& id, Ids& verdict, const char* fate) {
    verdict.insert(id);
    fates_.try_emplace(id, fate);
    contacts_[id].channel = Channel();
    door_.set_unheard(unheard_);
  }

  // All at once, since each address that swallows packets takes the whole patience.
  void call(const std::vector<Participant>& members) {
    struct Ring {
      const Participant* who;
      Handle socket = Handle();
      bool was_refused = false;
    };
    std::vector<Ring> rings;
    for (const Participant& who : members) {
      if (who.id == self_.id || !is_present(who.id)) continue;
      const auto [contact, is_new] = contacts_.try_emplace(who.id);
      if (is_new) contact->second.last_heard = clock_.now();
      if (!contact->second.channel.is_open()) rings.push_back({&who});
    }
    std::vector<std::thread> threads;
    std::atomic<size_t> ringing = rings.size();
    for (Ring& ring : rings) {
      threads.push_back(start_background_thread([&, own = &ring] {
        const Address address{door_.host_of(own->who->machine), own->who->port};
        own->socket = connect_to(address, for_at_most(patience_));
        own->was_refused = !own->socket && os::last_error() == std::errc::connection_refused;
        // At once: a door drops a caller that is slow to speak.
        Channel channel(std::move(own->socket));
        channel.send(Hail{door_.charter.secret, own->who->id, self_.machine});
        own->socket = channel.release();
        --ringing;
      }));
    }
    for (Deadline pause(0); ringing > 0; pause.back_off()) clock_.now();
    for (std::thread& thread : threads) thread.join();

    for (auto& [who, socket, was_refused] : rings) {
      if (was_refused) give_up_on(who->id, dead_, "died");
      Contact& contact = contacts_[who->id];
      contact.channel = Channel(std::move(socket));
      contact.channel.raise_limit();
      contact.has_answered = false;
      if (leader_ == who->id) leader_.clear();
    }
  }

  std::optional<Formation> read_contacts() {
    for (auto& [id, contact] : contacts_) {
      contact.channel.flush();
      while (const auto packet = contact.channel.receive()) {
        if (auto proposal = packet->as<Proposal>(); proposal && id == leader_)
          return accept(std::move(*proposal), std::move(contact.channel));
        if (const auto dismissal = packet->as<Dismissal>())
          fail("the job goes on without this process: {}", printable(dismissal->reason, 1024));
        const auto presence = packet->as<Presence>();
        if (!presence) {
          give_up_on(id, dead_, "died");
          break;
        }
        contact.last_heard = clock_.now();
        contact.has_answered = true;
        has_learned_ |= door_.learn(*presence);
        if (has_given_up_on(*presence, self_.id)) give_up_on(id, unheard_, "was cut off");
      }
      if (!contact.channel.is_open()) contact.has_answered = false;
      if (is_present(id) && patience_ > 0 && clock_.now() - contact.last_heard > patience_)
        give_up_on(id, unheard_, "gave no sign of life");
    }
    return std::nullopt;
  }

  void follow(const std::string& leader) {
    if (leader == leader_) return;
    if (!leader_.empty() && leader_ != self_.id) contacts_[leader_].channel = Channel();
    leader_ = leader;
    if (leader != self_.id) contacts_[leader].channel.send(own_pledge());
  }

  Pledge own_pledge() const { return {self_, peer_, is_newcomer_, door_.presence()}; }

  void sleep(const Participant& leader) {
    LOCKSTEP_REQUIRE(!limit_.has_run_out(),
                     "the ranks could not regroup within {:g} s: one is alive, but has not come "
                     "back to its Trainer. LOCKSTEP_WAIT_LIMIT sets this limit",
                     limit_.limit());
    if ((is_newcomer_ || leader.id == self_.id) && limit_.is_notice_due()) {
      log_notice(is_newcomer_ ? fmt::format("waiting for rank 0 ({}) to let this process in, after "
                                            "its next step",
                                            name_process(leader))
                              : "waiting for the other ranks to regroup");
    }
    Poller poller;
    poller.watch(door_.news().handle());
    bool must_redial = false;
    for (const auto& [id, contact] : contacts_) {
      contact.channel.watch_with(poller);
      must_redial |= is_present(id) && !contact.channel.is_open();
    }
    poller.wait(must_redial ? kRedialSeconds : kTickSeconds);
    door_.news().reset(poller);
  }

  // Why that caller cannot be seated beside those who are, if it cannot.
  std::string objection_to(const Pledge& pledge, const std::vector<Door::Caller>& seated) const {
    if (std::ssize(seated) == kMostElasticRanks)
      return fmt::format("it has {} ranks, the most that an elastic job may", kMostElasticRanks);
    for (const Door::Caller& other : seated) {
      if (has_given_up_on(pledge.presence, other.pledge->who.id) ||
          has_given_up_on(other.pledge->presence, pledge.who.id)) {
        return fmt::format("it and {} did not hear each other. {}", name_process(other.pledge->who),
                           kHowToRejoin);
      }
    }
    return "";
  }

  // Those who have the state come first, so that one of them is rank 0 for as long as any lives.
  std::vector<Door::Caller> seat(std::vector<Door::Caller> callers, const Lineage& lineage,
                                 std::vector<Participant> order) {
    prefer_first_machine(order);
    const auto place_of = [&](const Door::Caller& caller) {
      const auto is_it = [&](const Participant& who) { return who.id == caller.pledge->who.id; };
      return std::pair(caller.pledge->is_newcomer,
                       std::find_if(order.begin(), order.end(), is_it) - order.begin());
    };
    // A caller that hung up and came back is known by its newest pledge.
    std::reverse(callers.begin(), callers.end());
    std::stable_sort(callers.begin(), callers.end(),
                     [&](const auto& a, const auto& b) { return place_of(a) < place_of(b); });
    std::vector<Door::Caller> seated(1);
    seated[0].pledge = own_pledge();
    Ids seen;
    for (Door::Caller& caller : callers) {
      const Pledge& pledge = *caller.pledge;
      const bool belongs = pledge.is_newcomer || lineage.includes(pledge.who.id);
      if (!belongs || dead_.contains(pledge.who.id) || !seen.insert(pledge.who.id).second) continue;
      const std::string objection = objection_to(pledge, seated);
      objection.empty() ? seated.push_back(std::move(caller))
                        : caller.channel.send(Dismissal{objection});
    }
    return seated;
  }

  void require_majority(const Lineage& lineage, const Ids& present) const {
    // Those that refuse a process that has slept may have trained on without it, and finished.
    const bool has_slept = door_.was_suspended();
    const Generation* lacking = lineage.lacks_majority_of(present, has_slept ? Ids() : dead_);
    if (lacking == nullptr) return;
    const auto here = std::count_if(lacking->members.begin(), lacking->members.end(),
                                    [&](const auto& who) { return present.contains(who.id); });
    fail(
        "this process {}reaches only {} of the job's {} ranks, itself included. The others may be "
        "going on, so it stops, and writes nothing. {}; if they are gone, with --resume",
        has_slept ? "was suspended, and now " : "", here, lacking->members.size(), kHowToRejoin);
  }

  std::optional<Formation> lead(const Lineage& lineage, const std::vector<Participant>& order) {
    Ids needed;
    for (size_t i = 1; i < order.size(); ++i) needed.insert(order[i].id);
    auto callers = door_.take_pledged(needed);
    if (!callers) return std::nullopt;
    for (const Door::Caller& caller : *callers)
      has_learned_ |= door_.learn(caller.pledge->presence);
    if (has_learned_) return std::nullopt;  // They will call again.

    std::vector<Door::Caller> seated = seat(std::move(*callers), lineage, order);
    Proposal proposal{{lineage.generations.back().number + 1, random_secret()}};
    Ids present;
    for (const Door::Caller& caller : seated) {
      present.insert(caller.pledge->who.id);
      proposal.generation.members.push_back(caller.pledge->who);
      proposal.generation.members.back().rank = static_cast<int32_t>(proposal.peers.size());
      proposal.peers.push_back(caller.pledge->peer);
    }
    require_majority(lineage, present);
    proposal.routes = door_.presence().routes;

    Formation formation = accept(proposal, Channel());
    for (size_t rank = 1; rank < seated.size(); ++rank) {
      seated[rank].channel.send(proposal);
      formation.connections.channels.push_back(std::move(seated[rank].channel));
    }
    return formation;
  }

  Formation accept(Proposal proposal, Channel to_leader) {
    const Participant* own = proposal.generation.find(self_.id);
    LOCKSTEP_REQUIRE(own != nullptr && proposal.peers.size() == proposal.generation.members.size(),
                     "rank 0 sent a list of ranks without this one");
    door_.propose(proposal.generation);
    door_.learn({.routes = proposal.routes});
    Connections connections;
    connections.credentials = {own->rank, static_cast<int32_t>(proposal.peers.size()),
                               settings_.token};
    connections.session = proposal.generation.session;
    connections.peers = std::move(proposal.peers);
    for (Peer& peer : connections.peers) peer.address = door_.host_of(peer.machine);
    connections.channels.push_back(std::move(to_leader));
    connections.acceptor.add(std::move(dial_listener_));
    return {std::move(proposal.generation), std::move(connections)};
  }

  Door& door_;
  const Participant& self_ = door_.self;
  const Settings& settings_;
  const bool is_newcomer_;
  const double patience_;
  Fates& fates_;

  Handle dial_listener_ = open_port(door_.charter.is_public != 0);
  Peer peer_ = describe_self(settings_);
  std::map<std::string, Contact> contacts_;
  Ids dead_, unheard_;  // Neither verdict is taken back.
  std::string leader_;
  bool has_learned_ = false;
  AwakeClock clock_;
  Deadline limit_{settings_.wait_limit};
};

}  // namespace

Formation find_generation(Door& door, const Settings& settings, bool is_newcomer, double patience,
                          Fates& fates) {
  return Search(door, settings, is_newcomer, patience, fates).run();
}

}  // namespace lockstep::dist::detail
