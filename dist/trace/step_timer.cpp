#include "lockstep/dist/trace/step_timer.h"

#include <algorithm>

namespace lockstep::dist::detail {
namespace {

constexpr size_t kMostStepSamples = 512;

bool is_outside_training(activity::Phase phase) {
  return phase == activity::Phase::evaluating || phase == activity::Phase::saving;
}

}  // namespace

std::optional<StepTimer::StepSpan> StepTimer::enter(const activity::Event& event) {
  using activity::Phase;
  // A phase is recorded once it has been left, so this is always the one around the event.
  const Phase outer = activity::phase.load(std::memory_order_relaxed);
  if (is_outside_training(outer)) return std::nullopt;

  const bool is_phase = event.kind == activity::Event::Kind::phase;
  const auto phase = is_phase ? static_cast<Phase>(event.index) : Phase::user_code;
  const bool opens_step = phase == Phase::loading || phase == Phase::forward ||
                          (phase == Phase::backward && number_ == 0);
  const auto ended = opens_step ? follow_training(event) : std::nullopt;
  book(event, outer);
  return phase == Phase::optimizer ? end_step(event.end_ns) : ended;
}

// Takes up the training loop's own count, which a resumed run does not start at 0. If that has
// moved on with no optimizer to be seen, the step was replayed as a CUDA graph.
std::optional<StepTimer::StepSpan> StepTimer::follow_training(const activity::Event& event) {
  const int64_t number = activity::step.load(std::memory_order_relaxed) + 1;
  std::optional<StepSpan> ended;
  if (number_ == 0) {  // What came before was setting up.
    current_ = {};
    begin_ns_ = event.begin_ns;
  } else if (number > number_ && step_has_begun_) {
    ended = end_step(event.begin_ns);
  }
  number_ = std::max(number_, number);
  step_has_begun_ = true;
  return ended;
}

void StepTimer::book(const activity::Event& event, activity::Phase outer) {
  using Kind = activity::Event::Kind;
  const int64_t duration = event.end_ns - event.begin_ns;
  const auto move_to = [&](int64_t* column) {
    if (column != nullptr) *column += duration;
    if (int64_t* around = column_of(outer)) *around -= duration;
  };
  current_.additions += event.additions;
  if (event.kind == Kind::send) current_.bytes_sent += event.bytes;
  if (event.kind == Kind::call) move_to(&current_.exposed);
  if (event.kind == Kind::collective) {  // Exchanges may run side by side.
    current_.under_way += event.end_ns - std::max(event.begin_ns, under_way_until_ns_);
    under_way_until_ns_ = event.end_ns;
  }
  if (event.kind == Kind::phase) {
    const auto phase = static_cast<activity::Phase>(event.index);
    move_to(column_of(phase));
    if (is_outside_training(phase)) current_.elapsed -= duration;
  }
}

int64_t* StepTimer::column_of(activity::Phase phase) {
  using enum activity::Phase;
  if (phase == loading) return &current_.loading;
  if (phase == waiting) return &current_.exposed;
  const bool computes = phase == forward || phase == backward || phase == optimizer;
  return computes ? &current_.computing : nullptr;
}

StepTimer::StepSpan StepTimer::end_step(int64_t end_ns) {
  current_.elapsed += end_ns - begin_ns_;
  const auto add = [&](auto&... own) {
    std::apply([&](auto&... total) { ((total += own), ...); }, times_.total.fields());
  };
  std::apply(add, current_.fields());
  auto& samples = times_.samples;
  if (times_.steps++ % times_.stride == 0) {
    samples.push_back({current_.exposed, current_.under_way});
  }
  if (samples.size() == kMostStepSamples) {
    for (size_t i = 0; i < kMostStepSamples / 2; ++i) samples[i] = samples[2 * i];
    samples.resize(kMostStepSamples / 2);
    times_.stride *= 2;
  }

  const StepSpan ended{std::max<int64_t>(number_, 1), begin_ns_, end_ns};
  number_ = ended.number + 1;
  begin_ns_ = end_ns;
  current_ = {};
  step_has_begun_ = false;
  return ended;
}

RankTimes StepTimer::times(int64_t end_ns) const {
  if (times_.steps > 0) return times_;
  RankTimes whole{.total = current_, .samples = {{current_.exposed, current_.under_way}}};
  whole.total.elapsed += std::max<int64_t>(end_ns - begin_ns_, 0);
  return whole;
}

}  // namespace lockstep::dist::detail
