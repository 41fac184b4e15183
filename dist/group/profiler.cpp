#include "lockstep/dist/profiler.h"

#include "lockstep/dist/trace/diagnosis.h"
#include "lockstep/dist/trace/subscription.h"
#include "lockstep/dist/wire/gather.h"

namespace lockstep::dist {

struct Profiler::State {
  const ProcessGroup group;
  detail::Ledger ledger = {};
  detail::Subscription subscription{[this](const activity::Event& event) { ledger.enter(event); }};
};

Profiler::Profiler(const ProcessGroup& group) : state_(new State{group}) {}

Profiler::~Profiler() = default;

Profile Profiler::gather(CallSite site) const {
  detail::Account own;
  {
    const auto pause = detail::Subscription::pause();
    own = state_->ledger.account(activity::now_ns());
  }
  std::map<int, detail::Account> accounts;
  for (detail::Account& account : detail::gather_values(state_->group, own, site)) {
    accounts.emplace(static_cast<int>(accounts.size()), std::move(account));
  }
  return detail::diagnose(accounts, state_->group.info());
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
