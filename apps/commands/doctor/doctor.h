#pragma once

#include <string>
#include <vector>

#include "lockstep/dist/process_group.h"

namespace lockstep::apps::doctor {

struct Finding {
  std::string problem;
  std::string remedy;
};
using Findings = std::vector<Finding>;

using Row = std::vector<std::string>;
using Rows = std::vector<Row>;

// What was seen, as a table, and what is wrong with it.
struct Examination {
  Rows rows;
  Findings findings;
};

// Starts no GPU, so that the contexts which examine_ranks counts are the job's own.
Examination examine_machine(const dist::Settings& settings);
// This rank's fast kernels, against the plain ones. No rows on the CPU.
Examination examine_kernels(const dist::ProcessGroup& group);
// These two are collective, and give all ranks the same result.
Examination examine_ranks(const dist::ProcessGroup& group);
Examination examine_links(const dist::ProcessGroup& group);

// Collective: each rank's row, by rank.
Rows gather_rows(const dist::ProcessGroup& group, const Row& own);

}  // namespace lockstep::apps::doctor
