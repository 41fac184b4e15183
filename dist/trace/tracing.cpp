#include "lockstep/dist/trace/tracing.h"

#include <unistd.h>

#include <cstdlib>

#include "lockstep/dist/os/text.h"
#include "lockstep/dist/trace/trace_file.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/gpu.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

// After a failure the error comes first: a launcher does not wait long for a rank to tell it.
constexpr double kTraceSeconds = 30, kTraceSecondsAfterFailure = 0.5;

std::atomic<Tracing*> running_trace{nullptr};

// std::exit skips the destructors of main's variables. A forked child has none of the threads.
void finish_trace_at_exit() {
  static const pid_t owner = getpid();
  [[maybe_unused]] static const int registered = std::atexit([] {
    Tracing* tracing = running_trace.load();
    if (tracing != nullptr && getpid() == owner) tracing->finish(/*by_exception=*/false);
  });
}

KeepWaiting for_at_most(double seconds) {
  const int64_t deadline = activity::now_ns() + static_cast<int64_t>(seconds * 1e9);
  return [deadline] { return activity::now_ns() < deadline; };
}

// A process may form one group after another.
std::string next_trace_name() {
  static std::atomic<int> written{0};
  const int number = ++written;
  return number == 1 ? "trace.json" : fmt::format("trace-{}.json", number);
}

}  // namespace

std::unique_ptr<Tracing> Tracing::create(const GroupInfo& info, Health& health,
                                         const Meeting& meeting) {
  if (info.settings.trace_dir.empty() || running_trace.load() != nullptr) return nullptr;
  finish_trace_at_exit();
  return std::unique_ptr<Tracing>(new Tracing(info, health, meeting));
}

Tracing::Tracing(const GroupInfo& info, Health& health, const Meeting& meeting)
    : info_(info),
      health_(health),
      rank_(info.settings.rank),
      coordinator_(meeting.peers[0]),
      same_machine_(meeting.peers[rank_].machine == coordinator_.machine),
      session_(meeting.session) {
  const int world_size = info.settings.world_size;
  if (rank_ == 0 && world_size > 1) collector_.emplace(world_size, session_, origin_ns_);
  running_trace = this;
}

Tracing::~Tracing() { running_trace = nullptr; }

void Tracing::admit(Gate::Visitor& visitor) {
  if (collector_) collector_->admit(visitor);
}

void Tracing::connect() {
  if (rank_ == 0) {
    std::error_code error;
    // Absolute, since the program may change its directory.
    folder_ = std::filesystem::absolute(info_.settings.trace_dir, error);
    if (!error) std::filesystem::create_directories(folder_, error);
    if (error || access(folder_.c_str(), W_OK) != 0) {
      fail<InputError>(
          "cannot write a trace in {}: {}. Give --trace or LOCKSTEP_TRACE another folder",
          info_.settings.trace_dir, error ? error.message() : system_error_text());
    }
    return;
  }
  const KeepWaiting in_time = for_at_most(kTraceSeconds);
  const auto keep_waiting = [&] { return !health_.failed() && in_time(); };
  if (courier_.emplace().connect(coordinator_, {rank_, session_}, same_machine_, keep_waiting)) {
    return;
  }
  courier_.reset();
  health_.throw_if_failed();
  log_notice(
      fmt::format("rank {} is not traced, since rank 0, which writes the file, does not take "
                  "its trace. Give --trace or LOCKSTEP_TRACE to every rank",
                  rank_));
}

void Tracing::start() {
  if (rank_ != 0 && !courier_) return;
  recorder_.emplace(info_.settings.world_size);
  subscription_.emplace([this](const activity::Event& event) { recorder_->enter(event); });
}

void Tracing::finish(bool by_exception) noexcept {
  if (!subscription_) return;
  subscription_.reset();
  try {
    const std::string failure = health_.failed() ? health_.failure().text
                                : by_exception   ? "rank 0 left because of an exception"
                                                 : "";
    const double seconds = failure.empty() ? kTraceSeconds : kTraceSecondsAfterFailure;
    rank_ == 0 ? write(seconds, failure) : hand_in(seconds);
  } catch (const std::exception& error) {
    log_notice(fmt::format("rank {} could not finish the trace: {}", rank_, error.what()));
  }
}

TracePart Tracing::own_part(const std::function<int64_t(int64_t)>& shared_ns) const {
  return {.events = recorder_->to_json(rank_, shared_ns),
          .account = recorder_->account(),
          .contexts = gpu::devices_with_context(),
          .context_bytes = static_cast<int64_t>(gpu::context_bytes()),
          .dropped = recorder_->dropped()};
}

// If the part does not arrive, it is rank 0 that says so.
void Tracing::hand_in(double seconds) {
  const KeepWaiting in_time = for_at_most(seconds);
  courier_->compare_clocks(in_time);
  courier_->deliver(own_part([this](int64_t ns) { return courier_->shared_ns(ns); }), in_time);
}

void Tracing::write(double seconds, const std::string& failure) {
  TracePart own = own_part([this](int64_t ns) { return ns - origin_ns_; });
  auto parts = collector_ ? collector_->collect(seconds) : std::map<int, TracePart>();
  parts[0] = std::move(own);
  const std::filesystem::path path = folder_ / next_trace_name();
  // A command that was refused must not cost the user an earlier run's trace.
  if (!failure.empty() && parts[0].account.steps == 0 && std::filesystem::exists(path)) {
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
