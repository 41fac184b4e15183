#pragma once

#include "lockstep/dist/elastic/lineage.h"
#include "lockstep/dist/wire/messages.h"

// What is said at a Door. kProtocolVersion covers these too.
namespace lockstep::dist::detail {

// An address at which a machine was reached from another.
struct Route {
  std::string machine, host;
  auto fields() { return std::tie(machine, host); }
};

// A member's first words to another, once its group is gone.
struct Hail {
  static constexpr uint16_t kType = 65;
  std::string secret;
  std::string callee;  // Its id: another process may have got the port of one that died.
  std::string machine;
  auto fields() { return std::tie(secret, callee, machine); }
};

// The answer, and from then on the heartbeat.
struct Presence {
  static constexpr uint16_t kType = 66;
  Lineage lineage;
  std::vector<Route> routes;
  std::vector<std::string> unheard;  // Those that it has given up on, in its present search.
  auto fields() { return std::tie(lineage, routes, unheard); }
};

// To the one member that the sender would have as rank 0. Hanging up withdraws it.
struct Pledge {
  static constexpr uint16_t kType = 67;
  Participant who;
  Peer peer;
  uint8_t is_newcomer = 0;  // It does not have the run's state yet.
  Presence presence;
  auto fields() { return std::tie(who, peer, is_newcomer, presence); }
};

// The answer to a pledge. The connection goes on as the monitors' channel.
struct Proposal {
  static constexpr uint16_t kType = 68;
  Generation generation;
  std::vector<Peer> peers;
  std::vector<Route> routes;
  auto fields() { return std::tie(generation, peers, routes); }
};

// The other answer to a pledge.
struct Dismissal {
  static constexpr uint16_t kType = 69;
  std::string reason;
  auto fields() { return std::tie(reason); }
};

// What all members of a job hold alike, from its start to its end.
struct Charter {
  std::string secret;
  uint8_t is_public = 0;           // Its ports are open to other machines.
  std::vector<std::string> terms;  // What a newcomer must have the same, as "name: value".
  auto fields() { return std::tie(secret, is_public, terms); }
};

// The answer to a Knock with the right token.
struct Invitation {
  static constexpr uint16_t kType = 70;
  Charter charter;
  std::string machine;  // The sender's.
  Presence presence;
  auto fields() { return std::tie(charter, machine, presence); }
};

}  // namespace lockstep::dist::detail
