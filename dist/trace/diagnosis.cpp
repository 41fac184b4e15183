// A rank cannot tell by itself whether a collective was slow or a peer was late. The ranks together
// can: in each step, the one that spent least time in collectives arrived last and waited for
// nobody. Its time is what the transfer took, and whatever another spent beyond that was waiting.
#include <fmt/format.h>

#include <algorithm>

#include "lockstep/dist/trace/step_timer.h"

namespace lockstep::dist::detail {
namespace {

constexpr double kSecondsPerNs = 1e-9;
// The share of a step from which a lag, loading or communication is worth acting on.
constexpr double kNotableLag = 0.15, kNotableShare = 0.3;

struct Cause {
  const char* name;
  double Profile::Rank::* time;
  const char *activity, *advice;
};
constexpr Cause kCauses[] = {
    {"loading", &Profile::Rank::loading, "loading",
     "Look at its disk and its dataset, or give its loader workers."},
    {"computing", &Profile::Rank::computing, "computing",
     "It has more to compute, or a slower or busier processor."},
    {"other", &Profile::Rank::other, "the program's own code",
     "Look for logging or other work that only this rank does."},
};

double busy_time(const Profile::Rank& rank) { return rank.loading + rank.computing + rank.other; }

double step_time(const Profile::Rank& rank) {
  return busy_time(rank) + rank.transferring + rank.waiting;
}

struct Communication {
  double exposed = 0, under_way = 0;  // Seconds per step, for the last rank to arrive.
};

Communication least_communication(const std::map<int, RankTimes>& by_rank) {
  int64_t stride = 1;
  for (const auto& [rank, times] : by_rank) stride = std::max(stride, times.stride);
  Communication sum;
  for (size_t count = 0;; ++count) {
    RankTimes::Sample least{INT64_MAX, INT64_MAX};
    for (const auto& [rank, times] : by_rank) {
      const size_t index = count * (stride / std::max<int64_t>(times.stride, 1));
      if (index >= times.samples.size()) {
        const double scale = kSecondsPerNs / static_cast<double>(std::max<size_t>(count, 1));
        return {sum.exposed * scale, sum.under_way * scale};
      }
      least.exposed = std::min(least.exposed, times.samples[index].exposed);
      least.under_way = std::min(least.under_way, times.samples[index].under_way);
    }
    sum.exposed += static_cast<double>(least.exposed);
    sum.under_way += static_cast<double>(least.under_way);
  }
}

Profile::Rank mean_step(const RankTimes& times, double transferring) {
  const auto mean = [&](int64_t total) {
    return static_cast<double>(std::max<int64_t>(total, 0)) /
           static_cast<double>(std::max<int64_t>(times.steps, 1));
  };
  const Times& total = times.total;
  const double exposed = mean(total.exposed) * kSecondsPerNs;
  transferring = std::clamp(transferring, 0.0, exposed);
  return {mean(total.loading) * kSecondsPerNs,
          mean(total.computing) * kSecondsPerNs,
          transferring,
          exposed - transferring,
          mean(total.elapsed - total.loading - total.computing - total.exposed) * kSecondsPerNs,
          mean(total.bytes_sent),
          mean(total.additions)};
}

// The median of each busy time over the ranks but the slowest; zeros if it is alone.
Profile::Rank typical_rank(const Profile& profile, const std::map<int, RankTimes>& by_rank) {
  Profile::Rank typical;
  for (const Cause& cause : kCauses) {
    std::vector<double> times;
    for (const auto& [rank, own] : by_rank) {
      if (rank != profile.slowest_rank) times.push_back(profile.ranks[rank].*cause.time);
    }
    std::sort(times.begin(), times.end());
    if (!times.empty()) typical.*cause.time = times[times.size() / 2];
  }
  return typical;
}

const char* per_step(const Profile& profile) { return profile.steps > 0 ? " a step" : ""; }

void judge_ranks(Profile& profile, const std::map<int, RankTimes>& by_rank) {
  for (const auto& [rank, times] : by_rank) {
    if (busy_time(profile.ranks[rank]) > busy_time(profile.ranks[profile.slowest_rank])) {
      profile.slowest_rank = rank;
    }
  }
  const Profile::Rank slowest = profile.ranks[profile.slowest_rank];
  const Profile::Rank typical = typical_rank(profile, by_rank);
  const Cause& cause =
      *std::max_element(std::begin(kCauses), std::end(kCauses), [&](const auto& a, const auto& b) {
        return slowest.*a.time - typical.*a.time < slowest.*b.time - typical.*b.time;
      });
  profile.cause = cause.name;

  const double lag = std::max(0.0, busy_time(slowest) - busy_time(typical));
  if (by_rank.size() > 1 && lag > kNotableLag * step_time(slowest)) {
    profile.findings.push_back(fmt::format(
        "The slowest is rank {}, because of {}: {} ms{}, against {} ms on the other ranks. {}",
        profile.slowest_rank, cause.activity, milliseconds(slowest.*cause.time), per_step(profile),
        milliseconds(typical.*cause.time), cause.advice));
  } else if (by_rank.size() > 1) {
    profile.findings.push_back(
        fmt::format("The ranks keep pace. The slowest is rank {}, by {} ms{}, mostly in {}.",
                    profile.slowest_rank, milliseconds(lag), per_step(profile), cause.activity));
  }
  const double loading = (by_rank.size() > 1 ? typical : slowest).loading;
  if (loading > kNotableShare * step_time(slowest)) {
    profile.findings.push_back(
        fmt::format("Loading takes {:.0f}% of the time. A loader with workers loads ahead.",
                    100 * loading / step_time(slowest)));
  }
}

void judge_overlap(Profile& profile, const Communication& least, const GroupInfo& info) {
  const bool one_machine = std::all_of(info.ranks.begin(), info.ranks.end(),
                                       [](const RankInfo& rank) { return rank.machine == 0; });
  // Bytes on one machine move only while a thread copies them, however long a collective is open.
  const bool can_hide = info.progress == Progress::thread || !one_machine;
  const double whole = can_hide ? std::max(least.under_way, least.exposed) : least.exposed;
  if (whole <= 0) return;
  profile.hidden = 1 - least.exposed / whole;
  std::string finding =
      fmt::format("Communication takes {} ms{}, and {:.0f}% of it is hidden behind computing{}.",
                  milliseconds(whole), per_step(profile), 100 * *profile.hidden,
                  can_hide ? "" : ", since the ranks have no progress thread");
  if (profile.steps > 0 &&
      least.exposed > kNotableShare * step_time(profile.ranks[profile.slowest_rank])) {
    finding += " A larger batch would give the same bytes more work to pay for them.";
  }
  profile.findings.push_back(finding);
}

}  // namespace

Profile diagnose(const std::map<int, RankTimes>& by_rank, const GroupInfo& info) {
  const Communication least = least_communication(by_rank);
  Profile profile;
  profile.steps = by_rank.at(0).steps;
  profile.ranks.resize(info.settings.world_size);
  for (const auto& [rank, times] : by_rank) {
    profile.ranks[rank] = mean_step(times, least.exposed);
  }
  judge_ranks(profile, by_rank);
  if (by_rank.size() < profile.ranks.size()) {
    profile.findings.clear();  // The rank that is missing may be the one that all waited for.
  } else if (info.device == Device::cuda) {
    profile.findings.emplace_back(
        "These are the host's times. It only queues the GPU's work, and its waits for the results "
        "count as other; how much communication the GPU hid cannot be seen from here.");
  } else if (by_rank.size() > 1) {
    judge_overlap(profile, least, info);
  }
  return profile;
}

std::string milliseconds(double seconds) {
  const double value = seconds * 1e3;
  return fmt::format("{:.{}f}", value, value >= 100 ? 0 : value >= 10 ? 1 : value >= 1 ? 2 : 3);
}

}  // namespace lockstep::dist::detail
