// 3. Each rank works out its share alone, and together they must make the batch.

#include "checks/check.h"

namespace course {

std::vector<Share> shares_in(const Outcome& outcome, const std::string& name) {
  std::vector<Share> shares;
  for (const NamedTensors& result : outcome.results) {
    const auto ends = result[name].to_vector<int64_t>();
    shares.push_back({ends[0], ends[1]});
  }
  return shares;
}

void require_shares(const std::vector<Share>& shares, Share rows) {
  std::string table = "The shares are:";
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    table += text("\n  rank ", rank, ": [", shares[rank].begin, ", ", shares[rank].end, ")");
  }
  table += '\n';
  int64_t next = rows.begin, least = INT64_MAX, most = 0;
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    const auto [begin, end] = shares[rank];
    if (begin != next) {
      fail(text(table, "Rank ", rank, " begins at row ", begin, ", and should at row ", next, "."),
           "a share must begin where the one before it ends, so count the extra rows that the "
           "lower ranks took.");
    }
    if (end < begin) {
      fail(text(table, "Rank ", rank, " ends before it begins."),
           "a count where `end` belongs. `end` is the row after the share's last.");
    }
    if (end > rows.end) {
      fail(text(table, "Rank ", rank, " goes past the last row, which is ", rows.end - 1, "."),
           "every share is rounded up. Only rows % size of the ranks get an extra row.");
    }
    next = end;
    least = std::min(least, end - begin);
    most = std::max(most, end - begin);
  }
  if (next < rows.end) {
    fail(text(table, "No rank has the rows [", next, ", ", rows.end, ")."),
         "rows / size rounds down, and the remainder is left out.");
  }
  if (most - least > 1) {
    fail(text(table, "One rank has ", counted(most, "row"), " and another ", least, "."),
         "one rank takes up all the unevenness. All wait for the slowest, so spread the "
         "remainder, one row to a rank.");
  }
}

Check shares_check() {
  return {.name = "shares",
          .title = "Sharing out a batch",
          .cases = {{1, 5}, {2, 8}, {3, 10}, {4, 11}, {5, 3}, {3, 0}, {7, 100}, {6, 5'000'000'003}},
          .describe =
              [](const Case& task) {
                return text("With ", counted(task.ranks, "rank"), " and ", task.size, " rows");
              },
          .on_rank = [](Ranks& ranks, const Case& task) -> NamedTensors {
            const Share share = share_of(task.size, ranks.rank(), ranks.size());
            return {{"share", tensor<int64_t>({share.begin, share.end})}};
          },
          .judge =
              [](const Case& task, const Outcome& outcome) {
                require_shares(shares_in(outcome, "share"), {0, task.size});
              },
          .cause_of_errors = "there may be no rows, or fewer rows than ranks."};
}

}  // namespace course
