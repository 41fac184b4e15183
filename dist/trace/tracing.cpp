#include "lockstep/dist/trace/tracing.h"

#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/gpu.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

// After a failure the error comes first: a launcher does not wait long for a rank to tell it.
constexpr double kTraceSeconds = 30, kTraceSecondsAfterFailure = 0.5;

std::atomic<bool> is_tracing{false};

// A process may form one group after another.
std::string next_trace_name() {
  static std::atomic<int> written{0};
  const int number = ++written;
  return number == 1 ? "trace.json" : fmt::format("trace-{}.json", number);
}

}  // namespace

bool Tracing::is_wanted(const Settings& settings) {
  return !settings.trace_dir.empty() && !is_tracing;
}

Tracing::Tracing(const GroupInfo& info, GroupState& state, const Connections& connections)
    : info_(info),
      state_(state),
      rank_(info.settings.rank),
      coordinator_(connections.peers[0]),
      same_machine_(connections.peers[rank_].machine == coordinator_.machine),
      session_(connections.session) {
  const int world_size = info.settings.world_size;
  if (rank_ == 0 && world_size > 1) receiver_.emplace(world_size, session_, origin_ns_);
  is_tracing = true;
}

Tracing::~Tracing() { is_tracing = false; }

void Tracing::connect() {
  if (rank_ == 0) {
    std::error_code error;
    // Absolute, since the program may change its directory.
    folder_ = os::absolute(info_.settings.trace_dir);
    std::filesystem::create_directories(folder_, error);
    if (!error) error = os::check_writable(folder_);
    if (error) {
      fail<InputError>(
          "cannot write a trace in {}: {}. Give --trace or LOCKSTEP_TRACE another folder",
          info_.settings.trace_dir, error.message());
    }
    return;
  }
  const KeepWaiting in_time = for_at_most(kTraceSeconds);
  const auto keep_waiting = [&] { return !state_.failed() && in_time(); };
  if (sender_.emplace().connect(coordinator_, {rank_, session_}, same_machine_, keep_waiting)) {
    return;
  }
  sender_.reset();
  state_.throw_if_failed();
  log_notice(
      fmt::format("rank {} is not traced, since rank 0, which writes the file, does not take "
                  "its trace. Give --trace or LOCKSTEP_TRACE to every rank",
                  rank_));
}

void Tracing::start() {
  if (rank_ != 0 && !sender_) return;
  recorder_.emplace(info_.settings.world_size);
  subscription_.emplace([this](const activity::Event& event) { recorder_->enter(event); });
}

void Tracing::finish(bool by_exception) noexcept {
  if (!subscription_) return;
  subscription_.reset();
  try {
    const std::string failure = state_.failed() ? state_.failure().text
                                : by_exception  ? "rank 0 left because of an exception"
                                                : "";
    const double seconds = failure.empty() ? kTraceSeconds : kTraceSecondsAfterFailure;
    rank_ == 0 ? write(seconds, failure) : hand_in(seconds);
  } catch (const std::exception& error) {
    log_notice(fmt::format("rank {} could not finish the trace: {}", rank_, error.what()));
  }
}

TracePart Tracing::own_part(const std::function<int64_t(int64_t)>& shared_ns) const {
  return {.events = recorder_->to_json(rank_, shared_ns),
          .times = recorder_->times(),
          .contexts = gpu::devices_with_context(),
          .context_bytes = static_cast<int64_t>(gpu::context_bytes()),
          .dropped = recorder_->dropped()};
}

// If the part does not arrive, it is rank 0 that says so.
void Tracing::hand_in(double seconds) {
  const KeepWaiting in_time = for_at_most(seconds);
  sender_->compare_clocks(in_time);
  sender_->deliver(own_part([this](int64_t ns) { return sender_->shared_ns(ns); }), in_time);
}

void Tracing::write(double seconds, const std::string& failure) {
  TracePart own = own_part([this](int64_t ns) { return ns - origin_ns_; });
  auto parts = receiver_ ? receiver_->collect(seconds) : std::map<int, TracePart>();
  parts[0] = std::move(own);
  const std::filesystem::path path = folder_ / next_trace_name();
  // A command that was refused must not cost the user an earlier run's trace.
  if (!failure.empty() && parts[0].times.steps == 0 && std::filesystem::exists(path)) {
    return log_notice(fmt::format("{} is left as it was, since no step was taken", path.string()));
  }
  write_trace_file(path, parts, info_, failure);

  std::vector<int> missing;
  for (int rank = 0; rank < info_.settings.world_size; ++rank) {
    if (!parts.contains(rank)) missing.push_back(rank);
  }
  log_notice(fmt::format("Wrote {}{}", path.string(),
                         missing.empty() ? "" : ", without " + name_ranks(missing)));
}

}  // namespace lockstep::dist::detail
