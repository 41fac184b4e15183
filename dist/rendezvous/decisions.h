#pragma once

#include "lockstep/dist/types.h"
#include "lockstep/dist/wire/messages.h"

// What each rank concludes from the roster. All see the same roster, so all conclude the same.
namespace lockstep::dist::detail {

// This rank's entry, but for its address.
Peer describe_self(const Settings& settings);

void require_same_choices(const std::vector<Peer>& peers);
// Fills in the ranks and the back end for host tensors.
void describe_layout(const std::vector<Peer>& peers, GroupInfo& info);
// x86's baseline code rounds unlike all other, so if one rank uses it, all do.
void agree_on_cpu_variant(const std::vector<Peer>& peers, int rank);
// The usable cores, divided among the ranks that may run on the same ones.
double cores_per_rank(const std::vector<Peer>& peers, int rank);
Progress choose_progress(const GroupInfo& info, double cores, int threads);

}  // namespace lockstep::dist::detail
