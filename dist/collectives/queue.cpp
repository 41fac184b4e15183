#include "lockstep/dist/collectives/queue.h"

#include <algorithm>

#include "lockstep/dist/collectives/algorithms.h"
#include "lockstep/dist/collectives/blocking_call.h"

namespace lockstep::dist::detail {
namespace {

constexpr int64_t kSetupSequence = INT64_MIN;

constexpr activity::Event kPassingCall{activity::Event::Kind::call, "moving data"};

void trace_collective(const QueuedCall& queued) {
  activity::Tracer* tracer = activity::tracer.load(std::memory_order_acquire);
  if (tracer == nullptr) return;
  const Call& call = queued.call;
  size_t bytes = call.output.defined() ? std::max(call.input.nbytes(), call.output.nbytes()) : 0;
  for (const Message& message : call.sends) bytes += message.tensor.nbytes();
  const bool backend_moved_it = queued.backend && !queued.backend->staged();
  tracer->record({.kind = activity::Event::Kind::collective,
                  .name = to_string(call.signature.op),
                  .detail = backend_moved_it ? queued.backend->name() : queued.plan.method,
                  .sequence = call.signature.sequence,
                  .bytes = static_cast<int64_t>(bytes),
                  .begin_ns = queued.begin_ns,
                  .end_ns = activity::now_ns()});
}

}  // namespace

Queue::Queue(const Settings& settings, GroupState& state, Mesh& mesh)
    : rank_(settings.rank),
      world_size_(settings.world_size),
      algorithm_(settings.algorithm),
      state_(state),
      executor_(world_size_, [&mesh](int peer) { return mesh.link_to(peer); }),
      sequence_(kSetupSequence),
      thread_(state.queue_waker()) {}

void Queue::open_for_program(Pace pace, std::shared_ptr<DataBackend> host,
                             std::shared_ptr<DataBackend> device) {
  pace_ = pace;
  host_backend_ = std::move(host);
  device_backend_ = std::move(device);
  sequence_ = 0;
}

// Two machines send the same bytes and get the same bits either way, but their link would idle
// between the ring's hops.
Algorithm Queue::algorithm_for(const Call& call) const {
  const bool is_pair =
      pace_.crosses_network && world_size_ == 2 && call.signature.op == Op::all_reduce;
  return algorithm_ == Algorithm::automatic && is_pair && call.output.nbytes() <= 8 << 20
             ? Algorithm::direct
             : algorithm_;
}

std::shared_ptr<QueuedCall> Queue::enqueue(Call call) {
  state_.throw_if_failed();
  auto queued = std::make_shared<QueuedCall>(std::move(call), rank_, world_size_);
  Signature& signature = queued->call.signature;
  if (signature.op != Op::exchange) signature.sequence = sequence_ + 1;
  if (signature.op != Op::barrier) {
    queued->backend = signature.device == Device::cpu ? host_backend_ : device_backend_;
  }
  if (queued->backend) queued->operation = queued->backend->begin(queued->call);
  if (queued->backend && !queued->backend->staged()) {
    plan_signature_check(queued->plan, queued->call);
  } else {
    plan_call(queued->plan, queued->call, algorithm_for(queued->call));
  }
  calls_.push_back(queued);
  if (signature.op != Op::exchange) ++sequence_;
  thread_.set_has_work(true);
  return queued;
}

void Queue::run(Call call) {
  const BlockingCall blocking;
  std::shared_ptr<QueuedCall> queued;
  {
    const std::lock_guard turn(thread_);
    queued = enqueue(std::move(call));
    drive([&] { return queued->is_done(); });
  }
  if (queued->operation) queued->operation->join();
}

std::shared_ptr<QueuedCall> Queue::submit(Call call) {
  const activity::Span span(kPassingCall);
  const std::lock_guard turn(thread_);
  auto queued = enqueue(std::move(call));
  if (pace_.use_thread) {
    thread_.start(
        [this] { drive([this] { return thread_.should_pause(); }, Waiter::kThreadSpinNs); });
  }
  // The first bytes leave at once: for a short message that is all of them.
  guarded_pass();
  return queued;
}

void Queue::wait(QueuedCall& queued) {
  if (!queued.is_done()) {
    const BlockingCall blocking;
    const std::lock_guard turn(thread_);
    const auto is_it = [&](const auto& call) { return call.get() == &queued; };
    if (!queued.is_done() && std::none_of(calls_.begin(), calls_.end(), is_it))
      throw RankLost("this collective was begun before the job's ranks changed");
    drive([&] { return queued.is_done(); });
  }
  if (queued.operation) queued.operation->join();
}

bool Queue::test(QueuedCall& queued) {
  if (!queued.is_done() && !pace_.use_thread) poll();
  if (queued.is_done()) return true;
  state_.throw_if_failed();
  // The caller may be polling in a loop, on a core that another rank needs.
  if (!pace_.may_spin) {
    const BlockingCall blocking;
    std::this_thread::yield();
  }
  return false;
}

void Queue::wait_for_all() {
  const std::lock_guard turn(thread_);
  drive([&] { return calls_.empty(); });
}

void Queue::poll() {
  const std::unique_lock turn(thread_, std::try_to_lock);
  if (!turn) return;
  const activity::Span span(kPassingCall);
  while (guarded_pass()) continue;
  check_for_deserters();
}

void Queue::drive(auto finished, int64_t spin_ns) {
  if (!pace_.may_spin) spin_ns = 0;
  for (waiter_.restart(); !finished();) {
    if (guarded_pass()) {
      waiter_.restart();
    } else if (!waiter_.spin(spin_ns, awaits_backend_)) {
      check_for_deserters();
      waiter_.sleep(executor_.waits(), awaits_backend_, state_);
    }
  }
}

bool Queue::guarded_pass() {
  state_.throw_if_failed();
  try {
    return pass();
  } catch (...) {
    blame_current_exception();
  }
  state_.throw_failure();
}

// Advances the first call, or the whole run of exchanges that it begins.
bool Queue::pass() {
  executor_.begin_pass();
  awaits_backend_ = false;
  bool moved = false, may_launch = true;
  for (const auto& queued : calls_) {
    const bool is_exchange = queued->call.signature.op == Op::exchange;
    if (!is_exchange && queued != calls_.front()) break;
    moved |= advance(*queued, may_launch);
    const QueuedCall::Stage stage = queued->stage.load(std::memory_order_relaxed);
    if (!is_exchange || stage == QueuedCall::Stage::waiting) break;
    may_launch &= stage != QueuedCall::Stage::moving || !queued->operation;
  }
  if (!moved) return false;
  while (!calls_.empty() && calls_.front()->is_done()) calls_.pop_front();
  thread_.set_has_work(!calls_.empty());
  state_.note_moving();
  return true;
}

bool Queue::advance(QueuedCall& queued, bool may_launch) {
  using Stage = QueuedCall::Stage;
  const Stage before = queued.stage.load(std::memory_order_relaxed);
  Stage stage = before;
  Operation* operation = queued.operation.get();
  if (stage == Stage::waiting && (!operation || operation->ready())) {
    state_.enter(queued.call);
    if (activity::tracer.load(std::memory_order_relaxed)) queued.begin_ns = activity::now_ns();
    stage = Stage::moving;
  }
  const bool moved =
      stage == Stage::moving && executor_.advance(queued.plan, queued.call.signature);
  if (stage == Stage::moving && queued.plan.completed == std::ssize(queued.plan.steps) &&
      (!operation || may_launch || queued.backend->staged())) {
    if (operation) operation->launch();
    stage = Stage::launched;
  }
  if (stage == Stage::launched && (!operation || operation->finished())) {
    state_.leave(queued.call);
    if (queued.begin_ns != 0) trace_collective(queued);
    stage = Stage::done;
  }
  awaits_backend_ |= stage == Stage::waiting || stage == Stage::launched;
  queued.stage.store(stage, std::memory_order_release);
  return moved || stage != before;
}

}  // namespace lockstep::dist::detail
