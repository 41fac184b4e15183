// Runs pinned_bits.cpp with each variant of the CPU code.
#include "tests/kernels/variants.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {
namespace {

TEST(PinnedBits, EveryVariantTrainsToThePinnedHashes) {
  for (const std::string& variant : variants_here()) {
    const Outcome outcome = run({program("pinned_bits")}, {{"LOCKSTEP_ISA", variant}});
    EXPECT_EQ(outcome.code, 0) << variant << outcome;
  }
}

TEST(PinnedBits, SoDoesAJobWithAnotherVariantOnEachRank) {
  const std::vector<std::string> variants = variants_here();
  const FreePort port;
  std::vector<std::unique_ptr<Process>> ranks;
  for (int rank = 0; rank < 3; ++rank) {
    const Env env = rank_env(rank, 3, port, {{"LOCKSTEP_ISA", variants[rank % variants.size()]}});
    ranks.push_back(std::make_unique<Process>(Args{program("pinned_bits")}, env));
  }
  for (const auto& rank : ranks) {
    const Outcome outcome = rank->wait();
    EXPECT_EQ(outcome.code, 0) << outcome;
  }
}

}  // namespace
}  // namespace lockstep::test
