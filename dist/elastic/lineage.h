#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <tuple>
#include <vector>

// Who belongs to an elastic job, and who may carry it on. There are no clocks or sockets here.
namespace lockstep::dist::detail {

// Each of them calls every other after a loss.
constexpr int kMostElasticRanks = 128;

// A process. Its rank changes from one generation to the next, and its id does not.
struct Participant {
  std::string id, machine, host;
  int32_t pid = 0, port = 0;  // The port is its Door's.
  int32_t rank = 0;
  auto fields() { return std::tie(id, machine, host, pid, port, rank); }
};

// The ranks between two changes.
struct Generation {
  int64_t number = 0;
  std::string session;
  std::vector<Participant> members;  // In the order in which they would take over from rank 0.
  auto fields() { return std::tie(number, session, members); }

  const Participant* find(const std::string& id) const;
};

using Ids = std::set<std::string>;

// The newest generation that is known to have begun, and those proposed since. A proposed one may
// have begun without our knowing, so a successor needs a majority of each.
struct Lineage {
  std::vector<Generation> generations;
  auto fields() { return std::tie(generations); }

  // True if `other` told us anything new.
  bool merge(const Lineage& other);
  void propose(const Generation& next) { merge({{generations.front(), next}}); }
  bool includes(const std::string& id) const;
  // The members of all generations, in the order of succession.
  std::vector<Participant> candidates() const;
  // A generation that `present` may not succeed, or null. They need more than half of its members
  // that are not `dead`, or else half and the first of those.
  const Generation* lacks_majority_of(const Ids& present, const Ids& dead) const;
};

// Keeps the order, but for moving up those on the first one's machine, where its files are.
void prefer_first_machine(std::vector<Participant>& members);

}  // namespace lockstep::dist::detail
