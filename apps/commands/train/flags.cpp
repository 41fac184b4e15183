#include "apps/commands/train/flags.h"

#include <cstdlib>

#include "apps/cli/refuse.h"
#include "apps/commands/table_flags.h"
#include "apps/commands/train/run_folder.h"
#include "apps/commands/train/stored_flags.h"
#include "lockstep/dist/launch.h"
#include "lockstep/dist/settings.h"
#include "lockstep/kernels/os.h"

namespace lockstep::apps {
namespace {

void set_epochs(TrainFlags& flags, const std::string& text) {
  flags.task.until_best = text == "auto";
  if (flags.task.until_best) return;
  if (text.find_first_not_of("-0123456789") != std::string::npos)
    refuse("needs a whole number or auto, but got \"{}\"", text);
  flags.epochs = cli::parse_integer(text, INT64_MIN, INT64_MAX);
  if (flags.epochs < 1) refuse("must be at least 1, but got {}", text);
}

// torchrun sets the same variable as `lockstep run`.
bool launcher_may_restart() {
  const char* restarts = std::getenv("TORCHELASTIC_MAX_RESTARTS");
  return restarts != nullptr && std::strtol(restarts, nullptr, 10) > 0;
}

// A joiner writes nothing until it succeeds rank 0, when it may hold the only copy of the run.
void require_could_write(const std::filesystem::path& out) {
  std::filesystem::path nearest = os::absolute(out);
  for (std::error_code absent; !exists(nearest, absent) && nearest.has_relative_path();)
    nearest = nearest.parent_path();
  const std::error_code error = is_directory(nearest)
                                    ? os::check_writable(nearest)
                                    : std::make_error_code(std::errc::not_a_directory);
  if (error) refuse("--out: cannot write in {}: {}", out.string(), error.message());
}

}  // namespace

void add_train_flags(cli::Command& command, TrainFlags& flags) {
  command
      .flag("--data", flags.task.data,
            "A folder of pictures or IDX, safetensors, npy, a table, text, JSON lines, or "
            "'synthetic'")
      .value_name("PATH")
      .required();
  command.flag("--out", flags.out, "Where the weights, metrics and checkpoint go")
      .value_name("DIR")
      .required();
  command.flag("--test-data", flags.task.test_data, "Held-out data").value_name("PATH");
  command.flag("--target", flags.task.target, "The column of a table to predict")
      .value_name("NAME");
  table::add_flags(command, flags.task.table);
  table::add_encoding_flag(command, flags.task.reading.encoding, "Of a table or a text file");
  command.flag("--init", flags.task.init,
               "Starting weights: a safetensors file, a checkpoint or a folder");
  command.flag("--batch", flags.batch, "Rows per step, over all ranks")
      .at_least(1)
      .at_most(1 << 24);
  command
      .custom("--epochs", "The length of the whole run; default 1. auto: while held-out loss falls",
              [&flags](const std::string& text) { set_epochs(flags, text); })
      .value_name("N|auto");
  command
      .flag("--patience", flags.patience,
            "With auto: stop after N evaluations without a lower loss")
      .at_least(1);
  command.flag("--steps", flags.steps, "The same in steps; with --epochs, the shorter wins")
      .at_least(1);
  command.flag("--eval-every", flags.eval_every, "Steps between evaluations").at_least(1);
  command.flag("--no-shuffle", flags.no_shuffle, "Take the rows in the order of the file");
  add_step_flags(command, flags);
  command.flag("--schedule", flags.schedule, "Of the learning rate").one_of({"constant", "cosine"});
  command.flag("--warmup", flags.warmup, "Steps over which the rate rises").at_least(0);
  command
      .flag("--checkpoint-every", flags.checkpoint_every,
            "Steps between checkpoints; 0: at the end only")
      .at_least(0);
  command.flag("--resume", flags.resume,
               "Continue from DIR's checkpoint, or start if it has none. With only --out: as it "
               "was started");
  command.flag("--overwrite", flags.overwrite, "Replace the run that DIR holds");
  command.flag("--json", flags.json, "Print the result as one JSON object");
  command.runs_on_ranks();
  command.elastic_flags();

  command.recall(recall_flags);

  command.check([&flags, &command] {
    flags.given = command.given();
    if (flags.patience && !flags.task.until_best) refuse("--patience goes with --epochs auto");
    if (flags.task.until_best && flags.schedule == "cosine" && !flags.steps)
      refuse(
          "--schedule cosine needs the run's length, which --epochs auto leaves open. Add --steps");
    if (flags.out.empty()) refuse("--out must name a folder");
    flags.task.out = flags.out;
    if (flags.resume && flags.overwrite)
      refuse("--resume keeps the run in DIR and --overwrite replaces it: choose one");
    if (flags.overwrite && flags.checkpoint_every > 0 && launcher_may_restart()) {
      refuse(
          "with --max-restarts, --overwrite would delete the checkpoint at each restart. Remove "
          "the "
          "old run yourself, and give --resume");
    }
    require_no_foreign_flags(flags.out);
    if (!dist::read_settings().join.empty()) require_could_write(flags.out);
    // Under a launcher it is for rank 0 to look: the others may not even see the folder.
    if (!flags.resume && !flags.overwrite && !dist::under_launcher() &&
        dist::read_settings().join.empty())
      RunFolder::require_unused(flags.out);
  });
}

}  // namespace lockstep::apps
