#pragma once

#include <filesystem>

#include "lockstep/dist/trace/delivery.h"
#include "lockstep/dist/types.h"

namespace lockstep::dist::detail {

// The parts go by rank, and rank 0's is among them. `failure` is empty if the job ended well.
// docs/explain.md describes the format.
void write_trace_file(const std::filesystem::path& path, const std::map<int, TracePart>& parts,
                      const GroupInfo& info, const std::string& failure);

}  // namespace lockstep::dist::detail
