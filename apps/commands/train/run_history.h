#pragma once

#include <optional>
#include <span>
#include <string>

#include "apps/commands/train/flags.h"
#include "apps/commands/train/run_folder.h"
#include "lockstep/dist/elastic.h"

namespace lockstep::apps {

// The text of metrics.jsonl and ranks.jsonl. Every rank of an elastic job holds it, since any may
// come to write the folder.
class RunHistory {
 public:
  // On rank 0, at the start: notes that in ranks.jsonl, and gives what the constructor takes.
  static std::string begin(RunFolder& folder, int64_t step, int ranks);
  explicit RunHistory(const std::string& begun);

  void add_step(const dist::StepReport& report);
  // To the last step's line, unless it has one.
  void add_score(const Score& score);
  std::optional<double> last_loss() const;

  // Collective. Brings ranks.jsonl up to date. If rank 0 has no folder yet, it takes over --out, or
  // makes one beside it if that holds another run which it may not replace.
  void write(const dist::ProcessGroup& group, std::span<const dist::RankChange> changes,
             std::optional<RunFolder>& folder, const TrainFlags& flags) const;

 private:
  std::string_view last_line() const;
  std::filesystem::path choose_folder(const TrainFlags& flags) const;

  std::string ranks_, metrics_;
};

}  // namespace lockstep::apps
