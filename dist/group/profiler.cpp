#include "lockstep/dist/profiler.h"

#include "lockstep/dist/trace/step_timer.h"
#include "lockstep/dist/trace/subscription.h"
#include "lockstep/dist/wire/gather.h"

namespace lockstep::dist {

struct Profiler::State {
  const ProcessGroup group;
  detail::StepTimer timer = {};
  detail::Subscription subscription{[this](const activity::Event& event) { timer.enter(event); }};
};

Profiler::Profiler(const ProcessGroup& group) : state_(new State{group}) {}

Profiler::~Profiler() = default;

Profile Profiler::gather(CallSite site) const {
  detail::RankTimes own;
  {
    const auto pause = detail::Subscription::pause();
    own = state_->timer.times(activity::now_ns());
  }
  std::map<int, detail::RankTimes> by_rank;
  for (detail::RankTimes& times : detail::gather_values(state_->group, own, site)) {
    by_rank.emplace(static_cast<int>(by_rank.size()), std::move(times));
  }
  return detail::diagnose(by_rank, state_->group.info());
}

std::string to_string(const Profile& profile) {
  constexpr int kMostRows = 8;
  std::string text = profile.steps == 0 ? "Milliseconds in all:\n"
                                        : fmt::format("Milliseconds per step, over {} step{}:\n",
                                                      profile.steps, profile.steps == 1 ? "" : "s");
  const auto add_row = [&](const std::string& head, const auto&... cells) {
    text += fmt::format("  {:<9}{:>9}{:>11}{:>14}{:>9}{:>9}\n", head, cells...);
  };
  add_row("", "loading", "computing", "transferring", "waiting", "other");
  int left_out = 0;
  for (int rank = 0; rank < std::ssize(profile.ranks); ++rank) {
    if (rank >= kMostRows && rank != profile.slowest_rank) {
      ++left_out;
      continue;
    }
    const Profile::Rank& times = profile.ranks[rank];
    using detail::milliseconds;
    add_row(fmt::format("rank {}", rank), milliseconds(times.loading),
            milliseconds(times.computing), milliseconds(times.transferring),
            milliseconds(times.waiting), milliseconds(times.other));
  }
  if (left_out > 0) text += fmt::format("  and {} more\n", left_out);
  for (const std::string& finding : profile.findings) text += finding + "\n";
  text.pop_back();
  return text;
}

}  // namespace lockstep::dist
