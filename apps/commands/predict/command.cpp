// `lockstep predict`: rows or pictures through a trained model, or a prompt through a gpt or llama.

#include "apps/cli/refuse.h"
#include "apps/commands/commands.h"
#include "apps/commands/predict/generate.h"
#include "apps/commands/predict/rows.h"
#include "apps/commands/table_flags.h"
#include "lockstep/dist/process_group.h"

namespace lockstep::apps {
namespace {

struct PredictFlags {
  std::filesystem::path folder;
  RowOptions rows;
  std::optional<std::string> prompt;
  PromptOptions text;
};

void add_prompt_flags(cli::Command& command, PredictFlags& flags) {
  PromptOptions& text = flags.text;
  command.flag("--prompt", flags.prompt, "gpt, llama: the text to continue");
  command.flag("--tokens", text.tokens, "gpt, llama: the most tokens to add").at_least(0);
  command.flag("--temperature", text.temperature, "gpt, llama: 0 takes the likeliest token")
      .at_least(0);
  command.flag("--top-k", text.top_k, "gpt, llama: draw from this many tokens; 0 for all")
      .at_least(0);
  command.flag("--seed", text.seed, "gpt, llama: for drawing tokens");
}

void refuse_flags_of_the_other_kind(const PredictFlags& flags) {
  if (flags.prompt && flags.rows != RowOptions{})
    refuse("--keep, --probabilities, --decimal and --encoding go with --data, not with --prompt");
  if (!flags.prompt && flags.text != PromptOptions{})
    refuse("--tokens, --temperature, --top-k and --seed go with --prompt, not with --data");
}

void run_predict(PredictFlags& flags) {
  const std::string folder = flags.folder.string();
  if (flags.prompt.has_value() != flags.rows.data.empty())
    refuse("predict takes either --data FILE, for rows, or --prompt TEXT, for a gpt or llama");
  refuse_flags_of_the_other_kind(flags);
  if (std::filesystem::is_directory(flags.folder) &&
      holds_language_model(flags.folder) != flags.prompt.has_value())
    refuse("{} holds {}", folder,
           flags.prompt
               ? "no gpt or llama, which --prompt needs; for rows, give --data FILE"
               : "a language model, which continues text: give --prompt TEXT instead of --data");

  // A world of one, for its choice of device and threads.
  const auto group = dist::init_process_group();
  if (group.world_size() > 1) refuse("predict runs in one process; start it without a launcher");
  const std::unique_ptr<TrainedModel> model = load_run(flags.folder, group.device());
  if (!flags.prompt) return predict_rows(*model, flags.rows);
  flags.text.prompt = *flags.prompt;
  continue_text(*model, flags.text);
}

}  // namespace

void add_predict(cli::Command& parent) {
  cli::Command& command =
      parent.subcommand("predict", "Use a trained model on rows, pictures or text");
  PredictFlags& flags = command.state<PredictFlags>();
  command.flag("folder", flags.folder, "The --out folder of a run, or a Hugging Face folder")
      .value_name("DIR")
      .required();
  command.flag("--data", flags.rows.data, "The rows or pictures, in the form of the training data")
      .value_name("FILE");
  table::add_names_flag(command, "--keep", flags.rows.keep, "Columns to copy to the output");
  command.flag("--probabilities", flags.rows.probabilities, "Add a column for each class");
  table::add_decimal_flag(command, flags.rows.decimal);
  table::add_encoding_flag(command, flags.rows.encoding, "Of the table; default: as in training");
  add_prompt_flags(command, flags);
  command.device_flags();
  command.action([&] { run_predict(flags); });
}

}  // namespace lockstep::apps
