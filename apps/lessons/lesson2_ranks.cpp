// Lesson 2: a rank is a process, and all of them run the same program on different rows.
// See docs/lessons/2-ranks.md.

#include <fmt/ranges.h>

#include "apps/lessons/lesson.h"

using namespace lockstep;

static void meet(const dist::ProcessGroup& group) {
  const int rank = group.rank(), world_size = group.world_size();
  const dist::RankInfo& self = group.info().ranks[rank];

  // Nobody hands out the rows. Each rank works out its own share of the global batch.
  constexpr int64_t kRows = 10;
  const auto [first, rows] = nn::Shard{rank, world_size}.share_of(kRows);
  const Tensor mine = arange(kRows).slice(0, first, first + rows);

  const Tensor total = sum(mine);
  const auto own_sum = total.item<int64_t>();
  group.all_reduce(total);  // Every rank gives its value, and every rank gets the sum.

  lesson::print_in_order(
      group,
      fmt::format("rank {} of {} is process {} on {}: rows [{}] sum to {}, and all to {}", rank,
                  world_size, self.pid, self.device, fmt::join(mine.to_vector<int64_t>(), " "),
                  own_sum, total.item<int64_t>()));
  lesson::claim(total.item<int64_t>() == kRows * (kRows - 1) / 2, "each row counts once");
}

int main(int argc, char** argv) {
  return lesson::run_on_ranks(argc, argv, 3, "Ranks and world size", meet);
}
