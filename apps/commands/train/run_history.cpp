#include "apps/commands/train/run_history.h"

#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "apps/cli/refuse.h"
#include "lockstep/kernels/log.h"
#include "lockstep/kernels/os.h"
#include "lockstep/tensor/file.h"

namespace lockstep::apps {
namespace {

std::string json_line(const nlohmann::ordered_json& fields) {
  return fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::string line_of(const dist::RankChange& change) {
  return json_line({{"event", change.event},
                    {"step", change.step},
                    {"rank", change.rank},
                    {"host", change.host},
                    {"pid", change.pid},
                    {"reason", change.reason},
                    {"ranks", change.ranks},
                    {"time", change.time},
                    {"seconds", std::round(change.seconds * 1e4) / 1e4},
                    {"generation", change.generation}});
}

}  // namespace

std::string RunHistory::begin(RunFolder& folder, int64_t step, int ranks) {
  namespace fs = std::filesystem;
  const fs::path path = folder.locate() / RunFolder::kRanks;
  std::error_code absent;
  std::string lines(step > 0 && fs::exists(path, absent) ? map_file(path).view() : "");
  lines.erase(std::min(lines.rfind('\n', lines.find('\0')) + 1, lines.size()));
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  lines +=
      json_line({{"event", "started"}, {"step", step}, {"ranks", ranks}, {"time", time.count()}});
  write_file_atomically(path, lines);
  folder.note_origin(lines);
  folder.flush();
  return lines + '\0' + std::string(map_file(folder.locate() / RunFolder::kMetrics).view());
}

RunHistory::RunHistory(const std::string& begun)
    : ranks_(begun.substr(0, begun.find('\0'))), metrics_(begun.substr(ranks_.size() + 1)) {}

void RunHistory::add_step(const dist::StepReport& report) {
  append_step_fields(metrics_, report);
  metrics_ += "}\n";
}

std::string_view RunHistory::last_line() const {
  if (metrics_.size() < 2) return "";
  return std::string_view(metrics_).substr(metrics_.rfind('\n', metrics_.size() - 2) + 1);
}

void RunHistory::add_score(const Score& score) {
  if (last_line().empty() || metric_in(last_line(), "test_loss")) return;
  metrics_.insert(metrics_.size() - 2, json_fields(score));
}

std::optional<double> RunHistory::last_loss() const { return metric_in(last_line(), "loss"); }

std::filesystem::path RunHistory::choose_folder(const TrainFlags& flags) const {
  namespace fs = std::filesystem;
  const fs::path plain = os::normalized(flags.out / "").parent_path();
  fs::path path = flags.out;
  for (int number = 1; !RunFolder::has_origin(path, ranks_); ++number) {
    try {
      if (flags.overwrite && number == 1) {
        RunFolder(path).clear(flags.task.init);  // It leaves the metrics, which write() replaces.
      } else {
        RunFolder::require_unused(path);
      }
      std::error_code absent;
      fs::remove(path / RunFolder::kFlags, absent);  // Another run's. The next save stores ours.
      break;
    } catch (const InputError&) {
      path = fmt::format("{}.rescued-{}", plain.string(), number);
    }
  }
  std::error_code error;
  fs::create_directories(path, error);
  if (error) refuse("--out: cannot make the folder {}: {}", path.string(), error.message());
  return path;
}

void RunHistory::write(const dist::ProcessGroup& group, std::span<const dist::RankChange> changes,
                       std::optional<RunFolder>& folder, const TrainFlags& flags) const {
  using Path = std::filesystem::path;
  const bool takes_over = group.rank() == 0 && !folder;
  const Path path = takes_over ? choose_folder(flags) : folder ? folder->locate() : "";
  dist::replace_file(group, path / RunFolder::kRanks, [&](const Path& file) {
    std::string lines = ranks_;
    for (const dist::RankChange& change : changes) lines += line_of(change);
    write_file_atomically(file, lines);
  });
  // A new file, since a frozen writer still has the old one open, and locked.
  dist::replace_file(group, takes_over ? path / RunFolder::kMetrics : "",
                     [&](const Path& file) { write_file_atomically(file, metrics_); });
  if (!takes_over) return;
  folder.emplace(path).take_over(metrics_);
  folder->note_origin(ranks_);
  log_notice(fmt::format("The run is now saved in {} on {}", os::absolute(path).string(),
                         group.info().ranks[0].host));
}

}  // namespace lockstep::apps
