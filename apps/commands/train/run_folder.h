#pragma once

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "apps/commands/train/tensorboard.h"
#include "lockstep/dist/trainer.h"
#include "lockstep/kernels/os.h"

namespace lockstep::apps {

// How a model did on the held-out data.
struct Score {
  int64_t samples = 0;
  double loss = 0;
  std::optional<double> accuracy;  // Where there are classes.
  std::optional<double> rmse, r2;  // Where there are numbers. The first is in the user's units.
};

// "test loss 0.4012, accuracy 85.31% on 10000 samples"
std::string describe(const Score& score);
// The shortest text that reads back as the same f32, or null if it is not finite.
std::string json_number(double value);
// `, "test_loss": ..., "test_accuracy": ...`
std::string json_fields(const Score& score);
// Adds a line of metrics, up to where its score would go.
void append_step_fields(std::string& text, const dist::StepReport& report);
// NaN if the line has null there, and nothing if it lacks the name.
std::optional<double> metric_in(std::string_view line, std::string_view name);

// The folder that --out names. Only rank 0 has one.
class RunFolder {
 public:
  static constexpr const char* kCheckpoint = "checkpoint.safetensors";
  static constexpr const char* kFlags = "flags.json";
  static constexpr const char* kMetrics = "metrics.jsonl";
  static constexpr const char* kRanks = "ranks.jsonl";  // Only an elastic run has it.

  static bool holds_run(const std::filesystem::path& path);
  // Throws InputError if it does.
  static void require_unused(const std::filesystem::path& path);
  // Throws InputError if it has files that --resume would replace, and no checkpoint that they
  // belong to.
  static void require_resumable(const std::filesystem::path& path);

  // Whether its ranks.jsonl has the same first line as `ranks`, and so is of the same run.
  static bool has_origin(const std::filesystem::path& path, std::string_view ranks);

  // Creates the folder, and keeps other runs out of it. Nothing in it changes yet.
  explicit RunFolder(std::filesystem::path path);

  // Removes an earlier run's files, but for the weights if `init` is among them. Refuses if
  // `init` is the checkpoint.
  void clear(const std::filesystem::path& init) const;
  // Drops the metrics of later steps, which a killed run took after its last checkpoint. Returns
  // the last loss that remains.
  std::optional<double> continue_after(int64_t step);
  // Instead, for the successor of an elastic job's writer, who has put `metrics` there.
  void take_over(std::string_view metrics);
  // Lets locate tell such a successor's files from a stranger's.
  void note_origin(std::string ranks) { origin_ = std::move(ranks); }

  void log(const dist::StepReport& report, const std::optional<Score>& score);
  // Whether the last line holds an evaluation. If not, add_score gives it one.
  bool has_score() const { return has_score_; }
  void add_score(int64_t step, const Score& score);
  void flush();
  // Onto the disk, so that no checkpoint is ever ahead of the metrics.
  void sync();
  // Where to write now. The folder may have been moved, and another may have its name. If the run's
  // files were removed, this makes a new folder beside the old name.
  const std::filesystem::path& locate();

 private:
  void open_metrics();
  void move_to_new_folder();
  // Ends `line_`, and writes it.
  void end_line(int64_t step, const std::optional<Score>& score);
  [[noreturn]] void refuse_write(std::error_code cause = os::last_error()) const;

  std::filesystem::path path_;
  std::optional<os::File> on_disk_;  // The metrics again, to lock, cut and sync them.
  os::Stream metrics_;
  std::optional<os::File> written_;  // And again, to read them even after they were removed.
  std::optional<TensorBoardWriter> events_;
  int64_t last_step_ = 0;
  bool has_score_ = false;
  std::string line_, origin_;
  std::chrono::steady_clock::time_point flushed_;
};

}  // namespace lockstep::apps
