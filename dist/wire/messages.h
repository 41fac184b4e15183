#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

// All that ranks say to each other, apart from tensors and traces (trace/delivery.h). Rank 0 is the
// coordinator.
namespace lockstep::dist::detail {

// Raise it with any change to this file, to a frame, to a gathered value or to the steps of an
// algorithm.
constexpr uint16_t kProtocolVersion = 4;

// ---- Handshakes

// Reads the same in every version, so that a version can be refused.
struct Refusal {
  static constexpr uint16_t kType = 0;
  std::string reason;
  auto fields() { return std::tie(reason); }
};

// A rank's first words to the coordinator.
struct Join {
  static constexpr uint16_t kType = 1;
  int32_t rank = 0, world_size = 0;
  std::string token;    // The user's.
  std::string nonce;    // From the coordinator's published address, if it was found so.
  std::string job;      // The launcher's name for the job, if all ranks know it.
  std::string machine;  // Equal for ranks that share a loopback interface.
  auto fields() { return std::tie(rank, world_size, token, nonce, job, machine); }
};

// A rank's first words to a lower rank that it has tensors for, or wants some from.
struct Dial {
  static constexpr uint16_t kType = 2;
  int32_t rank = 0;
  std::string session;
  std::string memory, stamp;  // Where shared memory is on offer, and what is written in it.
  auto fields() { return std::tie(rank, session, memory, stamp); }
};

// A process's first words to an elastic job that it would join. elastic/messages.h has the rest.
struct Knock {
  static constexpr uint16_t kType = 64;
  std::string token;
  auto fields() { return std::tie(token); }
};

// The answer to a Join or a Dial.
struct Accept {
  static constexpr uint16_t kType = 3;
  std::string memory_problem;  // Why an offer of shared memory was declined.
  auto fields() { return std::tie(memory_problem); }
};

// ---- Rendezvous: Welcome once all have joined, then each rank's Peer, then the Roster

struct Welcome {
  static constexpr uint16_t kType = 4;
  std::string session;  // A fresh secret that ranks show each other.
  uint8_t spans_machines = 0;
  auto fields() { return std::tie(session, spans_machines); }
};

struct Peer {
  static constexpr uint16_t kType = 5;
  std::string host, machine;
  int32_t pid = 0;
  std::string address;  // Where it takes dials. Empty: at the coordinator's address.
  int32_t port = 0;
  std::string affinity;  // Equal for ranks that may run on the same cores.
  std::string cpu_variant;
  std::string choices;  // The settings that all ranks must share.
  auto fields() {
    return std::tie(host, machine, pid, address, port, affinity, cpu_variant, choices);
  }
};

struct Roster {
  static constexpr uint16_t kType = 6;
  std::vector<Peer> peers;
  auto fields() { return std::tie(peers); }
};

// From a launcher that gives up, to rank 0 or to the launcher in its place, which passes it on as
// the answer to a Join: the job cannot form.
struct Withdrawal {
  static constexpr uint16_t kType = 48;
  std::string token;
  int32_t world_size = 0, machine = 0, ranks_per_machine = 0;
  uint8_t is_bad_input = 0;
  std::string cause;
  auto fields() {
    return std::tie(token, world_size, machine, ranks_per_machine, is_bad_input, cause);
  }
};

// ---- The monitor

// One end's account of a TCP link, in bytes.
struct LinkStatus {
  int32_t peer = 0;
  uint64_t sent = 0, received = 0;
  uint8_t is_starved = 0;  // The last read found nothing.
  auto fields() { return std::tie(peer, sent, received, is_starved); }
};

// A rank's heartbeat.
struct Status {
  static constexpr uint16_t kType = 7;
  int64_t step = 0;
  int64_t sequence = 0;           // Of `call`; 0 if that is no collective.
  int64_t finished = 0;           // The last collective that it completed.
  std::string phase, call, site;  // The call that it is in, or else its last.
  uint8_t in_call = 0;
  int32_t awaited = -1;  // A rank that it is blocked on.
  double blocked_seconds = 0;
  std::vector<LinkStatus> links = {};
  auto fields() {
    return std::tie(step, sequence, finished, phase, call, site, in_call, awaited, blocked_seconds,
                    links);
  }
};

// The coordinator's heartbeat: what to show if it should be the one that falls silent.
struct Overview {
  static constexpr uint16_t kType = 8;
  std::string table;
  auto fields() { return std::tie(table); }
};

struct Notice {
  static constexpr uint16_t kType = 9;
  std::string text;
  auto fields() { return std::tie(text); }
};

// To the coordinator it is a report; from it, the verdict that every rank throws.
struct Failure {
  static constexpr uint16_t kType = 10;
  std::string text;
  int32_t culprit = -1;
  uint8_t is_mismatch = 0;  // The coordinator should first hear what the other ranks called.
  int32_t other_end = -1;   // The fault lies with the link between this rank and the culprit.
  enum : uint8_t { kNoLoss, kDeath, kSilence };
  uint8_t loss = kNoLoss;
  auto fields() { return std::tie(text, culprit, is_mismatch, other_end, loss); }

  // No program is at fault: a rank or a link is gone.
  bool is_loss() const { return loss != kNoLoss || other_end >= 0; }
  static Failure of_loss(uint8_t how, std::string text, int rank) {
    return {.text = std::move(text), .culprit = rank, .loss = how};
  }
};

// Sent on a clean exit, and relayed to all.
struct Goodbye {
  static constexpr uint16_t kType = 11;
  int32_t rank = 0;
  int64_t finished = 0;
  uint8_t by_exception = 0;
  auto fields() { return std::tie(rank, finished, by_exception); }
};

}  // namespace lockstep::dist::detail
