#include "lockstep/dist/collectives/queue.h"

#include "lockstep/dist/collectives/algorithms.h"
#include "lockstep/dist/monitor/failure_detector.h"
#include "lockstep/dist/os/thread.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

// Waking a sleeper takes tens of microseconds, and ranks in step are rarely more than a millisecond
// or two apart. A wait keeps the core at first, then offers it to others, then sleeps.
constexpr int64_t kKeepCoreNs = 20'000;
constexpr int64_t kCallerSpinNs = 2'000'000;
constexpr int64_t kThreadSpinNs = 50'000;
constexpr int kPassesPerClockReading = 16;
constexpr int64_t kTimeSliceNs = 1'000'000, kLongestCrowdNs = 500'000'000;

// An engine wakes nobody. After this long without news it is asked only once a millisecond.
constexpr int64_t kEngineSpinNs = 500'000'000;

// How long a rank whose link has ended waits to hear the cause before it blames the link.
constexpr double kCauseSeconds = 1.5;
constexpr int64_t kSetupSequence = -1'000'000;

constexpr activity::Event kBlockingCall{activity::Event::Kind::call, "waiting"};
constexpr activity::Event kPassingCall{activity::Event::Kind::call, "moving data"};

void trace_collective(const QueuedCall& job) {
  activity::Tracer* tracer = activity::tracer.load(std::memory_order_acquire);
  if (tracer == nullptr) return;
  const Call& call = job.call;
  size_t bytes = call.output.defined() ? std::max(call.input.nbytes(), call.output.nbytes()) : 0;
  for (const Message& message : call.sends) bytes += message.tensor.nbytes();
  const bool engine_moved_it = job.engine && !job.engine->staged();
  tracer->record({.kind = activity::Event::Kind::collective,
                  .name = to_string(call.signature.op),
                  .detail = engine_moved_it ? job.engine->name() : job.plan.method,
                  .sequence = call.signature.sequence,
                  .bytes = static_cast<int64_t>(bytes),
                  .begin_ns = job.begin_ns,
                  .end_ns = activity::now_ns()});
}

}  // namespace

// A caller's hold on the queue.
class Queue::Turn {
 public:
  explicit Turn(Queue& queue) : queue_(queue) {
    if (queue.mutex_.try_lock()) return;
    ++queue.callers_at_door_;
    queue.health_.queue_waker().wake();
    queue.mutex_.lock();
    --queue.callers_at_door_;
  }
  ~Turn() {
    const bool hand_over = queue_.pace_.use_thread && !queue_.jobs_.empty();
    queue_.mutex_.unlock();
    if (hand_over) queue_.work_for_thread_.notify_one();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

 private:
  Queue& queue_;
};

Queue::Queue(const Settings& settings, Health& health, Mesh& mesh)
    : rank_(settings.rank),
      world_size_(settings.world_size),
      algorithm_(settings.algorithm),
      health_(health),
      executor_(world_size_, [&mesh](int peer) { return mesh.link_to(peer); }),
      sequence_(kSetupSequence) {}

Queue::~Queue() {
  if (!thread_.joinable()) return;
  {
    const Turn turn(*this);
    closing_ = true;
  }
  work_for_thread_.notify_one();
  thread_.join();
}

void Queue::open_for_program(Pace pace, std::shared_ptr<Engine> host,
                             std::shared_ptr<Engine> device) {
  pace_ = pace;
  host_engine_ = std::move(host);
  device_engine_ = std::move(device);
  sequence_ = 0;
}

std::shared_ptr<QueuedCall> Queue::enqueue(Call call) {
  health_.throw_if_failed();
  auto job = std::make_shared<QueuedCall>(std::move(call), rank_, world_size_);
  Signature& signature = job->call.signature;
  if (signature.op != Op::exchange) signature.sequence = sequence_ + 1;
  if (signature.op != Op::barrier) {
    job->engine = signature.device == Device::cpu ? host_engine_ : device_engine_;
  }
  if (job->engine) job->operation = job->engine->begin(job->call);
  if (job->engine && !job->engine->staged()) {
    plan_signature_check(job->plan, job->call);
  } else {
    plan_call(job->plan, job->call, algorithm_);
  }
  jobs_.push_back(job);
  if (signature.op != Op::exchange) ++sequence_;
  has_jobs_.store(true, std::memory_order_relaxed);
  return job;
}

void Queue::run(Call call) {
  const activity::Span span(kBlockingCall);
  std::shared_ptr<QueuedCall> job;
  {
    const Turn turn(*this);
    job = enqueue(std::move(call));
    drive([&] { return job->is_done(); }, kCallerSpinNs);
  }
  if (job->operation) job->operation->join();
}

std::shared_ptr<QueuedCall> Queue::submit(Call call) {
  const activity::Span span(kPassingCall);
  const Turn turn(*this);
  auto job = enqueue(std::move(call));
  if (pace_.use_thread && !thread_.joinable()) {
    thread_ = start_background_thread([this] { serve_in_background(); });
  }
  // The first bytes leave at once: for a short message that is all of them.
  guarded_pass();
  return job;
}

void Queue::wait(QueuedCall& job) {
  if (!job.is_done()) {
    const activity::Span span(kBlockingCall);
    const Turn turn(*this);
    drive([&] { return job.is_done(); }, kCallerSpinNs);
  }
  if (job.operation) job.operation->join();
}

bool Queue::test(QueuedCall& job) {
  if (!job.is_done() && !pace_.use_thread) poll();
  if (job.is_done()) return true;
  health_.throw_if_failed();
  // The caller may be polling in a loop, on a core that another rank needs.
  if (!pace_.may_spin) {
    const activity::Span span(kBlockingCall);
    std::this_thread::yield();
  }
  return false;
}

void Queue::wait_for_all() {
  const Turn turn(*this);
  drive([&] { return jobs_.empty(); }, kCallerSpinNs);
}

void Queue::poll() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  const activity::Span span(kPassingCall);
  while (guarded_pass()) continue;
  check_for_deserters();
}

void Queue::serve_in_background() {
  std::unique_lock lock(mutex_);
  const auto should_pause = [&] { return jobs_.empty() || callers_at_door_ > 0; };
  while (true) {
    work_for_thread_.wait(lock, [&] { return closing_ || !should_pause(); });
    if (closing_) return;
    try {
      drive(should_pause, kThreadSpinNs);
    } catch (const Error&) {
      return;  // The job has failed, and the caller's next call throws the cause.
    }
  }
}

template <class Finished>
void Queue::drive(Finished finished, int64_t spin_ns) {
  if (!pace_.may_spin) spin_ns = 0;
  int idle_passes = 0;
  int64_t idle_since = 0;
  while (!finished()) {
    if (guarded_pass()) {
      idle_passes = 0;
      idle_since = 0;
      continue;
    }
    if (spin_ns > 0 && ++idle_passes < kPassesPerClockReading) continue;
    const int64_t now = activity::now_ns();
    if (idle_since == 0) idle_since = now;
    if (now - idle_since < std::min(spin_ns, kKeepCoreNs)) {
      idle_passes = 0;
    } else if (awaits_engine_ ? now - idle_since < kEngineSpinNs
                              : now - idle_since < spin_ns && now > crowded_until_ns_) {
      offer_core(now);
    } else {
      sleep();
    }
  }
}

// If another program takes the offer it keeps the core for a whole time slice, whereas a sleeper
// gets its core back as soon as it is woken. So after such a loss, waits sleep for a while.
void Queue::offer_core(int64_t now) {
  std::this_thread::yield();
  const int64_t lost = activity::now_ns() - now;
  if (lost > kTimeSliceNs) crowded_until_ns_ = now + lost + std::min(20 * lost, kLongestCrowdNs);
}

// Turns whatever goes wrong into the job's failure.
bool Queue::guarded_pass() {
  health_.throw_if_failed();
  try {
    return pass();
  } catch (const LinkLost& lost) {
    blame(lost);
  } catch (const FrameMismatch& mismatch) {
    health_.report(
        {fmt::format("ranks disagree: rank {} expects {} from rank {}, which sent {}. "
                     "Every send needs a recv of the same dtype and length, and every "
                     "rank must call the same collectives in the same order.",
                     rank_, describe(mismatch.expected), mismatch.peer, describe(mismatch.found)),
         -1, /*is_mismatch=*/1});
  } catch (const std::exception& error) {
    health_.report({fmt::format("rank {} failed in {}: {}", rank_, current_call(health_.status(0)),
                                error.what()),
                    rank_});
  }
  health_.throw_failure();
}

// Advances the first job, or the whole run of exchanges that it begins.
bool Queue::pass() {
  executor_.begin_pass();
  awaits_engine_ = false;
  bool moved = false, may_launch = true;
  for (const auto& job : jobs_) {
    const bool is_exchange = job->call.signature.op == Op::exchange;
    if (!is_exchange && job != jobs_.front()) break;
    moved |= advance(*job, may_launch);
    const QueuedCall::Stage stage = job->stage.load(std::memory_order_relaxed);
    if (!is_exchange || stage == QueuedCall::Stage::queued) break;
    may_launch &= stage != QueuedCall::Stage::moving || !job->operation;
  }
  if (!moved) return false;
  while (!jobs_.empty() && jobs_.front()->is_done()) jobs_.pop_front();
  has_jobs_.store(!jobs_.empty(), std::memory_order_relaxed);
  health_.note_moving();
  return true;
}

bool Queue::advance(QueuedCall& job, bool may_launch) {
  using Stage = QueuedCall::Stage;
  const Stage before = job.stage.load(std::memory_order_relaxed);
  Stage stage = before;
  Operation* operation = job.operation.get();
  if (stage == Stage::queued && (!operation || operation->ready())) {
    health_.enter(job.call);
    if (activity::tracer.load(std::memory_order_relaxed)) job.begin_ns = activity::now_ns();
    stage = Stage::moving;
  }
  const bool moved = stage == Stage::moving && executor_.advance(job.plan, job.call.signature);
  if (stage == Stage::moving && job.plan.completed == std::ssize(job.plan.steps) &&
      (!operation || may_launch || job.engine->staged())) {
    if (operation) operation->launch();
    stage = Stage::launched;
  }
  if (stage == Stage::launched && (!operation || operation->finished())) {
    finish(job);
    stage = Stage::done;
  }
  awaits_engine_ |= stage == Stage::queued || stage == Stage::launched;
  job.stage.store(stage, std::memory_order_release);
  return moved || stage != before;
}

void Queue::finish(QueuedCall& job) {
  health_.leave(job.call);
  if (job.begin_ns != 0) trace_collective(job);
}

void Queue::sleep() {
  check_for_deserters();
  const auto& waits = executor_.waits();
  health_.note_blocked_on(waits.empty() ? -1 : waits.back().peer);
  poller_.clear();
  poller_.watch(health_.queue_waker().fd());
  bool all_blocked = true;
  for (const auto& [peer, direction, link] : waits) {
    if (link != nullptr) all_blocked &= link->prepare_to_sleep(direction, poller_);
  }
  poller_.wait(!all_blocked ? 0 : awaits_engine_ ? 0.001 : kTickSeconds);
  health_.queue_waker().reset(poller_);
  for (const auto& [peer, direction, link] : waits) {
    if (link != nullptr) link->after_sleep(poller_);
  }
}

// A rank that has left closed its links, which we would notice; but we may have no link to it.
void Queue::check_for_deserters() {
  if (jobs_.empty()) return;
  const Signature& signature = jobs_.front()->call.signature;
  auto deserter =
      signature.op == Op::exchange ? std::nullopt : health_.deserter_from(signature.sequence);
  for (const auto& [peer, direction, link] : executor_.waits()) {
    if (deserter || link != nullptr) continue;
    deserter = health_.departure_of(peer);
    if (deserter && executor_.has_link(peer)) deserter.reset();  // It dialed since the pass.
  }
  if (!deserter) return;
  health_.report(desertion(*deserter, rank_, health_.status(0)));
  health_.throw_failure();
}

void Queue::blame(const LinkLost& lost) {
  health_.await_news_of(lost.peer, kCauseSeconds);
  const Status status = health_.status(0);
  auto deserter = status.sequence != 0 ? health_.deserter_from(status.sequence) : std::nullopt;
  if (!deserter) deserter = health_.departure_of(lost.peer);
  if (deserter) return health_.report(desertion(*deserter, rank_, status));
  health_.report({fmt::format("rank {} lost rank {} in {}: {}. Check that it is running, and that "
                              "no firewall stands between the two.",
                              rank_, lost.peer, current_call(status), lost.cause),
                  lost.peer});
}

}  // namespace lockstep::dist::detail
