#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "lockstep/dist/process_group.h"

// For programs whose ranks come and go. See docs/elastic.md.
namespace lockstep::dist {

// A process that left a running job, or joined it.
struct RankChange {
  std::string event;  // "left" or "joined"
  int rank = 0;       // The last that it had, or the first that it got.
  std::string host;
  int pid = 0;
  std::string reason;  // For leaving, such as "died".
  int64_t step = 0;    // So many steps had been taken.
  int ranks = 0;       // Afterwards.
  double time = 0;     // In seconds since 1970.
  // From the start of the interrupted step or call, until the new ranks had met. Changes with the
  // same `generation` share it.
  double seconds = 0;
  int64_t generation = 0;
};

// "rank 2 (pid 4242 on node7) died after step 310"
std::string to_string(const RankChange& change);

// Collective. Rank 0 calls `write` with a path to make a whole file at, which becomes `path`. A
// rank 0 that was frozen meanwhile, and has been replaced, cannot overwrite its successor's file.
// Only rank 0's `path` counts, and if that is empty nothing is written. An error is thrown on all
// ranks.
void replace_file(const ProcessGroup& group, const std::filesystem::path& path,
                  const std::function<void(const std::filesystem::path&)>& write);

}  // namespace lockstep::dist
