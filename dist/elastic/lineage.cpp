#include "lockstep/dist/elastic/lineage.h"

#include <algorithm>

namespace lockstep::dist::detail {

const Participant* Generation::find(const std::string& id) const {
  const auto found = std::find_if(members.begin(), members.end(),
                                  [&](const Participant& member) { return member.id == id; });
  return found != members.end() ? &*found : nullptr;
}

bool Lineage::merge(const Lineage& other) {
  if (other.generations.empty()) return false;
  const bool is_newer =
      generations.empty() || other.generations.front().number > generations.front().number;
  std::vector<Generation> merged{is_newer ? other.generations.front() : generations.front()};
  const auto add_proposed = [&](const std::vector<Generation>& list) {
    const size_t before = merged.size();
    for (const Generation& next : list) {
      const auto is_same = [&](const Generation& known) { return known.session == next.session; };
      if (next.number > merged.front().number &&
          std::none_of(merged.begin(), merged.end(), is_same))
        merged.push_back(next);
    }
    return merged.size() > before;
  };
  add_proposed(generations);
  const bool has_grown = add_proposed(other.generations);
  std::sort(merged.begin(), merged.end(), [](const Generation& a, const Generation& b) {
    return std::tie(a.number, a.session) < std::tie(b.number, b.session);
  });
  generations = std::move(merged);
  return is_newer || has_grown;
}

bool Lineage::includes(const std::string& id) const {
  return std::any_of(generations.begin(), generations.end(),
                     [&](const Generation& generation) { return generation.find(id) != nullptr; });
}

std::vector<Participant> Lineage::candidates() const {
  std::vector<Participant> all;
  Ids listed;
  for (auto generation = generations.rbegin(); generation != generations.rend(); ++generation) {
    for (const Participant& member : generation->members) {
      if (listed.insert(member.id).second) all.push_back(member);
    }
  }
  return all;
}

const Generation* Lineage::lacks_majority_of(const Ids& present, const Ids& dead) const {
  for (const Generation& generation : generations) {
    int counted = 0, here = 0;
    bool has_first = false;
    for (const Participant& member : generation.members) {
      if (dead.contains(member.id)) continue;
      if (counted++ == 0) has_first = present.contains(member.id);
      here += present.contains(member.id);
    }
    if (2 * here < counted + (counted > 0 && !has_first)) return &generation;
  }
  return nullptr;
}

void prefer_first_machine(std::vector<Participant>& members) {
  const std::string machine = members.front().machine;
  std::stable_partition(members.begin(), members.end(),
                        [&](const Participant& member) { return member.machine == machine; });
}

}  // namespace lockstep::dist::detail
