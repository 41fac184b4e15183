#include "lockstep/dist/trainer/elastic_run.h"

#include <algorithm>

#include "lockstep/dist/os/text.h"
#include "lockstep/dist/trainer/state.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

// So many regroupings in a row, with the same ranks and no turn finished, end the job.
constexpr int kMostIdleRegroups = 5;

constexpr const char* kTurnNames[] = {"train",       "a stop",         "evaluate",
                                      "save",        "check_replicas", "resume",
                                      "saved_steps", "refresh",        "together"};

// An Outcome, as the journal holds it.
struct StepRecord {
  double loss = 0, weight = 0, lr = 0, grad_norm = 0;
  uint8_t updated = 0, is_finite = 0, has_votes = 0;
  std::vector<int> non_finite_ranks;
  auto fields() {
    return std::tie(loss, weight, lr, grad_norm, updated, is_finite, has_votes, non_finite_ranks);
  }
};

// Why a rank voted, if it did.
struct Wish {
  int32_t signal = 0;
  uint8_t to_stop = 0, has_newcomer = 0;
  auto fields() { return std::tie(signal, to_stop, has_newcomer); }
};

const ProcessGroup& fit_for_elastic(const TrainerState& trainer) {
  if (trainer.options.cuda_graph) {
    fail<InputError>(
        "an elastic job cannot use a CUDA graph, since each update must wait until the sum is "
        "known to be whole. Turn one of the two off");
  }
  LOCKSTEP_REQUIRE(!group_of(trainer.group).before_call,
                   "Trainer: an elastic group serves one Trainer at a time");
  return trainer.group;
}

}  // namespace

ElasticRun::ElasticRun(TrainerState& trainer, const std::map<std::string, std::string>& terms)
    : trainer_(trainer),
      group_(group_of(trainer.group)),
      membership_(fit_for_elastic(trainer), terms) {
  own_.is_newcomer = lacks_share_ = !trainer.group.info().settings.join.empty();
  if (own_.is_newcomer) {
    regroup();
    announced_ = own_.chronicle.changes.size();
    log_notice(fmt::format("Joined after step {}, as rank {} of {}", own_.chronicle.step,
                           trainer.group.rank(), trainer.group.world_size()));
  } else {
    const Generation& first = membership_.generation();
    own_.chronicle = {.last = first, .writer = first.members[0].id};
    wait_for_sums();
    announce();
  }
  group_.before_call = [this] {
    group_.trust_results(false);
    LOCKSTEP_REQUIRE(!own_.state,
                     "this rank is catching up with an elastic job, so the others will not answer "
                     "a collective here. Call it within Trainer::together");
  };
}

ElasticRun::~ElasticRun() {
  if (own_.state) membership_.drop_out("ended before it had caught up");
}

std::string ElasticRun::take_turn(Turn kind, const std::function<std::string()>& work) {
  if (is_in_turn_) return work();
  turn_began_ns_ = activity::now_ns();
  for (; !own_.journal.has_unread(); regroup()) {
    try {
      is_in_turn_ = true;
      if (must_change_) change_ranks();
      if (!is_ready_) go_on();
      std::string result = work();
      group_.trust_results(true);
      is_in_turn_ = is_resuming = false;
      idle_regroups_ = 0;
      membership_.door().note_progress();
      const RunPosition& position = trainer_.position;
      own_.journal.write({static_cast<uint8_t>(kind), position.step, position.batches, result});
      return result;
    } catch (...) {
      is_in_turn_ = false;
      if (membership_.has_lost_rank() && ++idle_regroups_ <= kMostIdleRegroups) continue;
      // What this rank alone cannot do, such as taking over the files, another may.
      if (!is_ready_) membership_.drop_out("could not take up its part");
      throw;
    }
  }
  return replay(kind);
}

std::string ElasticRun::replay(Turn kind) {
  Journal::Entry entry = own_.journal.read();
  if (entry.kind != static_cast<uint8_t>(kind) || entry.kind >= std::size(kTurnNames)) {
    fail<InputError>(
        "after step {} this program comes to {}, but the job's came to {}. All ranks must make the "
        "same calls: give them the same command",
        trainer_.position.step, kTurnNames[static_cast<int>(kind)],
        entry.kind < std::size(kTurnNames) ? kTurnNames[entry.kind] : "something else");
  }
  is_resuming = false;
  if (entry.batches != trainer_.position.batches) trainer_.loader.seek(entry.batches);
  const bool is_newest = entry.step != trainer_.position.step && entry.step == own_.chronicle.step;
  trainer_.position.batches = entry.batches;
  activity::step.store(trainer_.position.step = entry.step, std::memory_order_relaxed);
  if (is_newest) {
    // So that on_step, and what follows it, see the weights of their step.
    try {
      trainer_.checkpoint.unpack(*own_.state);
    } catch (const InputError&) {
      // The program has yet to add a layer or a group.
    }
  }
  return std::move(entry.result);
}

// The program has now made the same changes as the donor's, so the state fits.
void ElasticRun::load_state() {
  trainer_.shared.adopt();
  try {
    trainer_.position.non_finite_streak = trainer_.checkpoint.unpack(*own_.state).non_finite_streak;
  } catch (const InputError& error) {
    fail<InputError>("cannot take the job's state: {}", error.what());
  }
  own_.state.reset();
  group_.note_joined();
}

// At the first turn of a generation that every rank computes.
void ElasticRun::go_on() {
  if (own_.state) load_state();
  trainer_.shares->regroup(trainer_.group, std::exchange(lacks_share_, false));
  trainer_.attach();
  trainer_.has_begun = trainer_.buffers_differ = false;
  trainer_.saved_step = -1;
  wait_for_sums();
  announce();
  if (trainer_.options.on_regroup) {
    const std::vector<RankChange> changes(own_.chronicle.changes.begin(),
                                          own_.chronicle.changes.end());
    trainer_.options.on_regroup(changes);
  }
  is_ready_ = true;
}

// NCCL, when it is aborted, releases the stream with a part of a sum. So the host looks at the sum
// before it queues the update, which throws if the group has failed.
void ElasticRun::wait_for_sums() {
  if (trainer_.group.device() == Device::cpu) return;
  trainer_.step->before_update = [this](const Tensor& summary) {
    raw::to(summary, Device::cpu);
    group_.trust_results(true);
  };
}

void ElasticRun::announce() {
  const std::vector<Chronicle::Change>& changes = own_.chronicle.changes;
  const size_t first = std::exchange(announced_, changes.size());
  if (trainer_.group.rank() != 0) return;
  std::string text;
  for (size_t i = first; i < changes.size(); ++i) text += to_string(changes[i]) + "\n";
  const int ranks = trainer_.group.world_size();
  if (!text.empty()) {
    text += fmt::format("Going on with {} rank{}, after {:.2f} s. ", ranks, ranks == 1 ? "" : "s",
                        changes.back().seconds);
  }
  const std::string address = membership_.join_address();
  log_notice(text + (address.empty()
                         ? "No rank can join, since the job has no LOCKSTEP_TOKEN"
                         : "Ranks with the job's LOCKSTEP_TOKEN may --join " + address));
}

void ElasticRun::regroup() {
  is_ready_ = must_change_ = false;
  own_.may_differ |= trainer_.shared.has_grown();
  trainer_.step.reset();
  trainer_.shared.adopt();
  for (int idle = 0;; ++idle) {
    const size_t before = membership_.generation().members.size();
    try {
      membership_.regroup(own_.is_newcomer);
      hand_over(trainer_.group, membership_, own_, trainer_.position.step, turn_began_ns_,
                [this] { return trainer_.checkpoint.pack(trainer_.position); });
      if (membership_.generation().members.size() != before) idle_regroups_ = 0;
      group_.trust_results(true);
      return;
    } catch (...) {
      if (membership_.generation().members.size() != before) idle = 0;
      if (membership_.has_lost_rank() && idle < kMostIdleRegroups) continue;
      membership_.drop_out("could not regroup");
      throw;
    }
  }
}

bool ElasticRun::train(int64_t total_steps) {
  LOCKSTEP_REQUIRE(!is_in_turn_, "Trainer: train cannot be called within together, or a step");
  TrainerState& trainer = trainer_;
  trainer.position.batches = trainer.loader.position();
  while (trainer.position.step < total_steps) {
    const std::string result = take_turn(Turn::step, [this] { return compute_step(); });
    if (const auto step = decode<StepRecord>(result)) {
      const StepReport report{trainer.position.step, step->loss,        step->weight, step->lr,
                              step->grad_norm,       step->updated != 0};
      trainer.receive({report, step->is_finite != 0, step->non_finite_ranks, step->has_votes != 0});
      trainer.save_or_check_if_due();
    } else {
      trainer.stop_agreed = true;
    }
    if (trainer.stop_if_agreed()) return false;
  }
  return true;
}

// Empty if there are too few ranks to take a step.
std::string ElasticRun::compute_step() {
  TrainerState& trainer = trainer_;
  const ProcessGroup& group = trainer.group;
  if (group.world_size() < group.info().settings.min_ranks) return "";
  trainer.begin();
  if (const std::string& writer = membership_.generation().members[0].id;
      writer != own_.chronicle.writer) {
    trainer.save_if_unsaved();  // The last checkpoint may have gone with its machine.
    own_.chronicle.writer = writer;
  }

  // A step changes nothing else before its sum is whole, and nothing can interrupt it after that.
  if (std::exchange(buffers_revision_, trainer.model.revision()) != trainer.model.revision()) {
    buffers_.clear();
    buffers_before_.clear();
    const auto keep = [this](const NamedTensors& buffers) {
      for (const auto& [name, value] : buffers) {
        buffers_.push_back(value);
        buffers_before_.push_back(raw::clone(value));
      }
    };
    keep(trainer.model.named_buffers());
    if (trainer.options.before_step) keep(trainer.shared.extras.named_buffers());
  }
  for (size_t i = 0; i < buffers_.size(); ++i) raw::copy(buffers_before_[i], buffers_[i]);
  std::vector<double> rates(trainer.options.before_step ? trainer.optimizer.group_count() : 0);
  for (size_t i = 0; i < rates.size(); ++i) rates[i] = trainer.optimizer.base_lr(i);
  const int64_t batches = trainer.loader.position();
  std::vector<nn::Batch> share;
  try {
    trainer.shares->begin_step();
    share = trainer.loader.next_micro_batches();
    trainer.run_step(share, /*vote=*/group.rank() == 0 && membership_.door().has_newcomer());
  } catch (...) {
    if (!membership_.has_lost_rank()) throw;
    for (size_t i = 0; i < buffers_.size(); ++i) raw::copy(buffers_[i], buffers_before_[i]);
    for (size_t i = 0; i < rates.size(); ++i) trainer.optimizer.set_lr(rates[i], i);
    trainer.loader.seek(batches);
    throw;
  }
  trainer.position.batches = trainer.loader.position();
  activity::step.store(++trainer.position.step, std::memory_order_relaxed);

  std::string result;
  trainer.step->note();
  trainer.step->collect([&](const Outcome& outcome) {
    const StepReport& report = outcome.report;
    result =
        encode(StepRecord{report.loss, report.weight, report.lr, report.grad_norm, report.updated,
                          outcome.is_finite, outcome.stop_voted, outcome.non_finite_ranks});
  });
  try {
    trainer.shares->end_step(share);
  } catch (const RankLost&) {
    // The step stands, and the next turn meets the loss.
  }
  return result;
}

std::optional<int> ElasticRun::meet() {
  const ProcessGroup& group = trainer_.group;
  std::vector<Wish> wishes;  // Stays empty if the meeting is only read about.
  const std::string decision = take_turn(Turn::meeting, [&] {
    const bool has_newcomer = group.rank() == 0 && membership_.door().has_newcomer();
    wishes =
        gather_values(group, Wish{trainer_.own_signal(), trainer_.stop_requested, has_newcomer});
    int staying = 0, signal = 0;
    bool stops = false;
    for (const Wish& wish : wishes) {
      staying += !asks_to_leave(wish.signal);
      stops |= wish.to_stop || (wish.signal != 0 && !asks_to_leave(wish.signal));
      signal = std::max(signal, wish.signal);
    }
    stops |= staying == 0 || staying + wishes[0].has_newcomer < group.info().settings.min_ranks;
    return stops ? encode(signal) : "";
  });
  if (!decision.empty()) return decode<int>(decision);
  if (wishes.empty()) return std::nullopt;

  must_change_ = wishes[0].has_newcomer != 0;
  leaving_signal_ = wishes[group.rank()].signal;
  for (const Participant& member : membership_.generation().members) {
    const int signal = wishes[member.rank].signal;
    if (signal != 0) membership_.fates()[member.id] = "left on " + signal_name(signal);
    must_change_ |= signal != 0;
  }
  return std::nullopt;
}

// Ends the group as a loss would, so that there is one way to the next generation.
void ElasticRun::change_ranks() {
  const int signal = std::exchange(leaving_signal_, 0);
  must_change_ = false;
  try {
    trainer_.group.barrier();  // Now no rank is in a collective of its program's.
  } catch (const RankLost&) {
    // Another rank was through first.
  }
  group_.break_up("ranks left or joined");
  if (signal == 0) throw RankLost("the ranks are to change");

  const std::string reason = fmt::format("rank {} leaves on {}, and the job goes on without it",
                                         trainer_.group.rank(), signal_name(signal));
  log_notice(reason);
  trainer_.step.reset();
  group_.dissolve();
  trainer_.signals.reset();
  raise_signal(signal);  // It takes its usual course: this process has nothing to save.
  throw Error(reason);
}

}  // namespace lockstep::dist::detail
