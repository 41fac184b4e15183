#pragma once

#include "lockstep/dist/elastic/door.h"
#include "lockstep/dist/rendezvous/rendezvous.h"

namespace lockstep::dist::detail {

// Why each of some participants is no longer there, by id.
using Fates = std::map<std::string, std::string>;

// What takes the place of rendezvous for a later generation.
struct Formation {
  Generation generation;
  Connections connections;
};

// Finds the next generation. Each survivor calls every other member, and pledges itself to the
// first in the order of succession that answers. That one proposes the generation as soon as all
// are accounted for: pledged, dead, or silent for `patience` seconds. Throws if this process is to
// have no part in it.
Formation find_generation(Door& door, const Settings& settings, bool is_newcomer, double patience,
                          Fates& fates);

}  // namespace lockstep::dist::detail
