#pragma once

#include "lockstep/dist/elastic/handover.h"
#include "lockstep/dist/trainer.h"

namespace lockstep::dist::detail {

struct TrainerState;

// The Trainer's calls that involve other ranks.
enum class Turn : uint8_t { step, meeting, evaluate, save, check, resume, peek, refresh, together };

// Carries a Trainer through changes of its ranks. Each step or call is a turn, which counts once
// any surviving rank has finished it. A turn that none has finished is taken again by the next
// generation. Those that others have finished are read from the journal, so that the program of a
// rank that lags, or that has just joined, comes to the same line as theirs.
class ElasticRun {
 public:
  // A process that joins returns once it has the run's state. `terms` must be the job's.
  ElasticRun(TrainerState& trainer, const std::map<std::string, std::string>& terms);
  ~ElasticRun();

  // What `work` gives, which must be the same on all ranks. Within a turn it is just called.
  std::string take_turn(Turn kind, const std::function<std::string()>& work);
  bool train(int64_t total_steps);
  // After a vote: lets ranks leave and join. If the job is to stop instead, gives the signal or 0.
  std::optional<int> meet();

  // Set while the tensors may hold a part of a checkpoint, until the turn is over.
  bool is_resuming = false;

 private:
  std::string replay(Turn kind);
  void load_state();
  void go_on();
  void regroup();
  std::string compute_step();
  void wait_for_sums();
  void announce();
  [[noreturn]] void change_ranks();

  TrainerState& trainer_;
  Group& group_;
  Membership membership_;
  Holdings own_;
  std::vector<Tensor> buffers_, buffers_before_;
  std::optional<uint64_t> buffers_revision_;
  bool is_in_turn_ = false, is_ready_ = true, lacks_share_ = false;
  bool must_change_ = false;  // At the next turn, since the program may call collectives before it.
  int leaving_signal_ = 0;
  int idle_regroups_ = 0;
  size_t announced_ = 0;
  int64_t turn_began_ns_ = activity::now_ns();
};

}  // namespace lockstep::dist::detail
