// Each lesson checks its own claim, and exits with 1 if it does not hold.
#include "tests/explain/commands.h"

namespace lockstep::test {
namespace {

TEST(Lessons, AllRunAsTheirPagesSay) {
  const std::pair<Args, const char*> lessons[] = {
      {{"lesson1_autograd"}, "in this order: second, first"},
      {{"lesson1_autograd", "--graph"}, "digraph"},
      {{"lesson2_ranks"}, "rows [7 8 9] sum to 24, and all to 45"},
      {{"lesson3_ring"}, "rank 3 has 15 everywhere, and sent 6000 numbers to sum 4000"},
      {{"lesson4_ddp"}, "rank 1, 12 rows"},
      {{"lesson5_buckets"}, "12 all-reduces, 11 of them begun during backward"},
      {{"lesson6_exact"}, "Exact mode, 1 rank against 3: 0 of 544 weights differ"},
      {{"lesson7_failures", "slow"}, "The slowest is rank 1, because of loading"},
      {{"lesson7_failures", "dead"}, "closed without a goodbye"},
      {{"lesson7_failures", "mismatched"}, "ranks disagree on collective 1"}};
  for (const auto& [command, phrase] : lessons) {
    EXPECT_TRUE(contains(succeed(command, {{"LOCKSTEP_DEVICE", "cpu"}}).out, {phrase}));
  }
}

TEST(Lessons, HoldAtOtherWorldSizes) {
  for (const char* lesson : {"lesson2_ranks", "lesson3_ring", "lesson4_ddp", "lesson6_exact"}) {
    for (const char* ranks : {"1", "5"}) succeed({lesson, "--nproc", ranks, "--device", "cpu"});
  }
}

}  // namespace
}  // namespace lockstep::test
