// `lockstep explain`: reads what a run left in a folder, and writes one page about it, or
// predicts its step on another cluster.

#include "apps/cli/refuse.h"
#include "apps/commands/commands.h"
#include "apps/commands/explain/page.h"
#include "apps/commands/explain/what_if.h"
#include "lockstep/tensor/file.h"

namespace lockstep::apps {
namespace {

struct ExplainFlags {
  std::filesystem::path folder, trace, out;
  std::optional<std::string> what_if;
};

explain::Run read_run(const ExplainFlags& flags) {
  namespace fs = std::filesystem;
  std::error_code unreadable;
  if (!fs::is_directory(flags.folder, unreadable)) {
    refuse("{} is not a folder. Name the one that --out or --trace was given",
           flags.folder.string());
  }
  explain::Run run{flags.folder.string()};
  const fs::path metrics = flags.folder / "metrics.jsonl";
  if (fs::exists(metrics, unreadable)) run.metrics = explain::read_metrics(metrics);
  if (run.metrics && run.metrics->steps == 0) run.metrics.reset();
  const fs::path ranks = flags.folder / "ranks.jsonl";
  if (fs::exists(ranks, unreadable)) run.changes = explain::read_rank_changes(ranks);

  fs::path trace = flags.trace.empty() ? flags.folder : flags.trace;
  if (fs::is_directory(trace, unreadable)) trace /= "trace.json";
  if (!flags.trace.empty() || fs::exists(trace, unreadable)) run.trace = explain::read_trace(trace);
  if (!run.metrics && !run.trace) {
    refuse(
        "{0} holds no trace.json, and no metrics.jsonl with a step in it. Run lockstep train with "
        "--out {0}, or any program with --trace {0}",
        flags.folder.string());
  }
  if (run.trace)
    run.batch = explain::read_batch_size(flags.folder / "checkpoint.safetensors", *run.trace);
  return run;
}

void write_report(const ExplainFlags& flags) {
  const explain::Run run = read_run(flags);
  const std::filesystem::path page = flags.out.empty() ? flags.folder / "report.html" : flags.out;
  write_file_atomically(page, explain::render_page(run));
  fmt::print("Wrote {}\n", page.string());
}

void print_prediction(const ExplainFlags& flags) {
  if (!flags.out.empty()) refuse("--what-if prints its answer and writes no page. Leave out --out");
  fmt::print("{}\n", explain::answer_what_if(read_run(flags), *flags.what_if));
}

}  // namespace

void add_explain(cli::Command& parent) {
  cli::Command& command = parent.subcommand("explain", "Write a page that shows what a run did");
  auto& flags = command.state<ExplainFlags>();
  command.flag("folder", flags.folder, "Holds metrics.jsonl, trace.json or both")
      .value_name("DIR")
      .required();
  command.flag("--trace", flags.trace, "The trace, or its folder, if it is elsewhere");
  command.flag("--out", flags.out, "The page; default DIR/report.html").value_name("FILE");
  command
      .flag("--what-if", flags.what_if,
            "Print a predicted step as JSON. Keys: ranks, gbit, latency-us, bucket-mb, algorithm, "
            "batch")
      .value_name("ranks=8,gbit=1");
  command.action([&flags] { flags.what_if ? print_prediction(flags) : write_report(flags); });
}

}  // namespace lockstep::apps
