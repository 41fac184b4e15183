#pragma once

#include <functional>

#include "lockstep/dist/collectives/plan.h"
#include "lockstep/dist/transport/link.h"

namespace lockstep::dist::detail {

// Heads every transfer. The receiver knows what it must say, and only compares: no length off the
// wire is ever used.
struct FrameHeader {
  Signature signature;
  uint64_t payload_bytes = 0;

  bool operator==(const FrameHeader&) const = default;
};
static_assert(sizeof(FrameHeader) == 32 && std::has_unique_object_representations_v<FrameHeader>);

// Thrown when a frame is not the one expected.
struct FrameMismatch {
  int peer;
  Signature expected, found;
};

// Runs plans, in passes. A pass moves a piece of every step that can move, and never blocks.
class Executor {
 public:
  // Gives the link to a rank, or null if there is none yet.
  using LinkFinder = std::function<Link*(int peer)>;
  struct Wait {
    int peer;
    Ready direction;
    Link* link;
  };

  Executor(int world_size, LinkFinder find_link)
      : find_link_(std::move(find_link)), taken_in_pass_(2 * static_cast<size_t>(world_size)) {}

  // Plans that are advanced in one pass take their turns on each link in that order.
  void begin_pass() {
    ++pass_;
    waits_.clear();
  }
  // True if anything moved.
  bool advance(Plan& plan, const Signature& signature);
  // What kept steps from moving in this pass.
  const std::vector<Wait>& waits() const { return waits_; }
  bool has_link(int peer) const { return find_link_(peer) != nullptr; }

 private:
  bool transfer(Plan& plan, Step& step, const Signature& signature);

  LinkFinder find_link_;
  uint64_t pass_ = 0;
  std::vector<uint64_t> taken_in_pass_;  // By peer and direction.
  std::vector<Wait> waits_;
};

}  // namespace lockstep::dist::detail
