#include "apps/commands/train/run_folder.h"

#include <fmt/compile.h>

#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "apps/cli/refuse.h"
#include "apps/data/table/text.h"
#include "lockstep/kernels/log.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kMetricsFile = RunFolder::kMetrics;
constexpr std::string_view kLineStart = "{\"step\": ", kScoreStart = ", \"test_", kLineEnd = "}\n";
constexpr const char* kWeightFiles[] = {"model.safetensors",
                                        "schema.json",
                                        "config.json",
                                        "tokenizer.json",
                                        "tokenizer_config.json",
                                        "generation_config.json",
                                        "special_tokens_map.json",
                                        "added_tokens.json",
                                        "vocab.json",
                                        "merges.txt",
                                        "chat_template.jinja",
                                        "chat_template.json"};

// Empty metrics are what a start that was refused leaves behind.
const char* file_of_a_run(const fs::path& folder) {
  for (const char* name : {RunFolder::kCheckpoint, kWeightFiles[0], kMetricsFile}) {
    std::error_code absent;
    if (fs::file_size(folder / name, absent) > 0 && !absent) return name;
  }
  return nullptr;
}

// As far as it goes: a killed run may have written part of a line.
bool starts_as_our_metrics(const fs::path& path) {
  std::string start(200, '\0');
  std::ifstream file(path);
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  if (start.find('\n') == start.npos) return start.starts_with(kLineStart.substr(0, start.size()));
  char next = 0;
  return std::sscanf(start.c_str(), "{\"step\": %*d, \"loss\": %*[^,], \"lr\":%c", &next) == 1;
}

// Of a line whose score may be there in part.
size_t length_before_score(const std::string& line) {
  const size_t comma = line.rfind(',');
  const size_t end = line.find(':', comma) == line.npos ? comma : line.size();
  return std::min({end, line.find(kScoreStart), line.find('}')});
}

// The ranks of a run that was just killed may take a moment to go. A file system that has no locks
// gives no protection.
bool lock_out_other_runs(os::File& file) {
  for (int attempt = 0; attempt < 40; ++attempt) {
    if (file.lock(/*wait=*/false) || os::last_error() != std::errc::operation_would_block)
      return true;
    std::this_thread::sleep_for(50ms);
  }
  return false;
}

}  // namespace

std::string describe(const Score& score) {
  std::string text = fmt::format("test loss {:.4f}", score.loss);
  if (score.accuracy) text += fmt::format(", accuracy {:.2f}%", 100 * *score.accuracy);
  if (score.rmse) text += fmt::format(", RMSE {:.6g}", *score.rmse);
  if (score.r2) text += fmt::format(", R² {:.4f}", *score.r2);
  return text + " on " + table::counted(score.samples, "sample");
}

std::string json_number(double value) {
  const auto single = static_cast<float>(value);
  return std::isfinite(single) ? fmt::format(FMT_COMPILE("{}"), single) : "null";
}

std::string json_fields(const Score& score) {
  std::string fields = ", \"test_loss\": " + json_number(score.loss);
  if (score.accuracy) fields += ", \"test_accuracy\": " + json_number(*score.accuracy);
  if (score.rmse) fields += ", \"test_rmse\": " + json_number(*score.rmse);
  if (score.r2) fields += ", \"test_r2\": " + json_number(*score.r2);
  return fields;
}

void append_step_fields(std::string& text, const dist::StepReport& report) {
  fmt::format_to(std::back_inserter(text), FMT_COMPILE("{{\"step\": {}, \"loss\": {}, \"lr\": {}"),
                 report.step, json_number(report.loss), json_number(report.lr));
  if (report.grad_norm != 0) text += ", \"grad_norm\": " + json_number(report.grad_norm);
  if (!report.updated) text += ", \"dropped\": true";
}

std::optional<double> metric_in(std::string_view line, std::string_view name) {
  const std::string key = fmt::format("\"{}\": ", name);
  const size_t at = line.find(key);
  if (at == line.npos) return std::nullopt;
  const std::string value(line.substr(at + key.size(), 32));
  return value.starts_with("null") ? NAN : std::strtod(value.c_str(), nullptr);
}

bool RunFolder::has_origin(const fs::path& path, std::string_view ranks) {
  std::string first;
  std::getline(std::ifstream(path / kRanks), first);
  return !first.empty() && ranks.starts_with(first + '\n');
}

bool RunFolder::holds_run(const fs::path& path) { return file_of_a_run(path) != nullptr; }

void RunFolder::require_unused(const fs::path& path) {
  if (const char* name = file_of_a_run(path)) {
    refuse(
        "{} already holds a run ({}). Add --resume to continue it or --overwrite to replace it, "
        "or choose another --out",
        path.string(), name);
  }
  for (const char* name : kWeightFiles) {
    std::error_code absent;
    if (!fs::exists(path / name, absent)) continue;
    refuse("{} has a {}, which a run would replace or take for its own. Choose another --out",
           path.string(), name);
  }
}

void RunFolder::require_resumable(const fs::path& path) {
  std::error_code absent;
  if (!starts_as_our_metrics(path / kMetricsFile)) {
    refuse(
        "{} has a {} that is not from lockstep train, and which a run would replace. Choose "
        "another --out",
        path.string(), kMetricsFile);
  }
  if (fs::exists(path / kCheckpoint, absent)) return;
  for (const char* name : kWeightFiles) {
    if (!fs::exists(path / name, absent)) continue;
    refuse(
        "{} has no checkpoint to resume from, but a {}, which a new run would replace. Choose "
        "another --out, or give --overwrite instead of --resume",
        path.string(), name);
  }
}

RunFolder::RunFolder(fs::path path) : path_(std::move(path)), metrics_(nullptr, std::fclose) {
  std::error_code error;
  fs::create_directories(path_, error);
  if (error && !exists(os::absolute(path_).root_path()))
    error = std::make_error_code(std::errc::no_such_device);
  if (error) refuse("--out: cannot make the folder {}: {}", path_.string(), error.message());
  open_metrics();
}

void RunFolder::open_metrics() {
  metrics_ = os::open_for_appending(path_ / kMetricsFile);
  if (!metrics_)
    refuse("--out: cannot write in {}: {}", path_.string(), os::last_error().message());
  if (!lock_out_other_runs(on_disk_.emplace(path_ / kMetricsFile, os::File::Mode::append))) {
    refuse("another run is writing to {}. Stop it, or choose another --out", path_.string());
  }
  written_.emplace(path_ / kMetricsFile, os::File::Mode::read);
}

const fs::path& RunFolder::locate() {
  if (on_disk_->is_at(path_ / kMetricsFile)) return path_;
  if (has_origin(path_, origin_) && holds_run(path_))
    refuse<Error>("another rank has taken over {}, so this one writes no more", path_.string());
  const fs::path old = path_, metrics = on_disk_->whereabouts().value_or("");
  // If the metrics alone were moved, they lie among other people's files.
  std::error_code absent;
  if (metrics.filename() == kMetricsFile &&
      fs::exists(metrics.parent_path() / events_->name(), absent)) {
    path_ = metrics.parent_path();
  } else {
    move_to_new_folder();
  }
  log_notice(fmt::format("{} was moved, replaced or emptied, so the run is saved in {}",
                         old.string(), path_.string()));
  return path_;
}

void RunFolder::move_to_new_folder() {
  flush();
  const fs::path folder = os::normalized(path_ / "").parent_path();
  std::error_code error;
  for (int number = 1; number == 1 || !fs::create_directories(path_, error); ++number) {
    if (error && error != std::errc::file_exists && error != std::errc::not_a_directory) {
      refuse<Error>("{} was moved or replaced, and {} cannot be made instead: {}", folder.string(),
                    path_.string(), error.message());
    }
    path_ = fmt::format("{}.rescued-{}", folder.string(), number);
  }
  std::string lines;
  for (char piece[1 << 14]; const size_t got = written_->read(piece).value_or(0);)
    lines.append(piece, got);
  open_metrics();
  if (!on_disk_->write(lines)) refuse_write();
  events_.emplace(path_, last_step_ + 1);
}

void RunFolder::clear(const fs::path& init) const {
  if (!holds_run(path_)) return;
  std::error_code absent;
  if (fs::equivalent(init, path_ / kCheckpoint, absent))
    refuse("--overwrite would delete {}, which --init starts from. Choose another --out",
           init.string());
  for (const char* name : {kCheckpoint, kRanks, "trace.json", "report.html",
                           "adapter/adapter_config.json", "adapter/adapter_model.safetensors"})
    fs::remove(path_ / name);
  TensorBoardWriter::remove_files(path_);
  if (fs::equivalent(init, path_, absent) || fs::equivalent(init, path_ / kWeightFiles[0], absent))
    return;
  // A run writes these two only beside a tokenizer.json. Without one they are the user's.
  const bool has_tokenizer = fs::exists(path_ / "tokenizer.json", absent);
  for (const std::string_view name : kWeightFiles) {
    if (has_tokenizer || (name != "vocab.json" && name != "merges.txt")) fs::remove(path_ / name);
  }
}

std::optional<double> RunFolder::continue_after(int64_t step) {
  std::optional<double> last_loss;
  size_t kept = 0;
  bool is_cut_short = false;
  std::ifstream lines(path_ / kMetricsFile, std::ios::binary);
  for (std::string line; std::getline(lines, line);) {
    long long number = 0;
    double loss = 0;
    const int fields = std::sscanf(line.c_str(), "{\"step\": %lld, \"loss\": %lf", &number, &loss);
    if (fields < 1 || number > step) break;
    // A line that the checkpoint covers was once whole, so only a kill in add_score can have cut
    // it.
    is_cut_short = lines.eof() && number == step && line.find("\"lr\"") != line.npos;
    if (lines.eof() && !is_cut_short) break;
    last_loss = fields == 2 ? loss : NAN;
    if (is_cut_short) line.resize(length_before_score(line));
    has_score_ = line.find(kScoreStart) != line.npos;
    last_step_ = number;
    kept += line.size() + (is_cut_short ? 0 : 1);
  }
  if (!on_disk_->resize(kept) || (is_cut_short && !on_disk_->write(kLineEnd))) refuse_write();
  events_.emplace(path_, step + 1);
  return last_loss;
}

// The last writer's events may lack its last moments, or lie on another machine.
void RunFolder::take_over(std::string_view metrics) {
  TensorBoardWriter::remove_files(path_);
  events_.emplace(path_, 1);
  while (!metrics.empty()) {
    const std::string_view line = metrics.substr(0, metrics.find('\n'));
    metrics.remove_prefix(std::min(metrics.size(), line.size() + 1));
    last_step_ = static_cast<int64_t>(metric_in(line, "step").value_or(0));
    has_score_ = line.find(kScoreStart) != line.npos;
    for (const char* name :
         {"loss", "lr", "grad_norm", "test_loss", "test_accuracy", "test_rmse", "test_r2"}) {
      if (const auto value = metric_in(line, name)) events_->add_scalar(name, last_step_, *value);
    }
  }
}

void RunFolder::log(const dist::StepReport& report, const std::optional<Score>& score) {
  line_.clear();
  append_step_fields(line_, report);
  events_->add_scalar("loss", report.step, report.loss);
  events_->add_scalar("lr", report.step, report.lr);
  if (report.grad_norm != 0) events_->add_scalar("grad_norm", report.step, report.grad_norm);
  end_line(report.step, score);
}

void RunFolder::add_score(int64_t step, const Score& score) {
  if (has_score_ || last_step_ != step) return;
  flush();
  if (!on_disk_->resize(on_disk_->size().value_or(0) - kLineEnd.size())) refuse_write();
  line_.clear();
  end_line(step, score);
  sync();
}

void RunFolder::end_line(int64_t step, const std::optional<Score>& score) {
  if (score) {
    line_ += json_fields(*score);
    events_->add_scalar("test_loss", step, score->loss);
    if (score->accuracy) events_->add_scalar("test_accuracy", step, *score->accuracy);
    if (score->rmse) events_->add_scalar("test_rmse", step, *score->rmse);
    if (score->r2) events_->add_scalar("test_r2", step, *score->r2);
  }
  line_ += kLineEnd;
  last_step_ = step;
  has_score_ = score.has_value();
  if (std::fwrite(line_.data(), 1, line_.size(), metrics_.get()) != line_.size())
    refuse_write({errno, std::generic_category()});
  if (std::chrono::steady_clock::now() - flushed_ > 250ms) flush();
}

void RunFolder::flush() {
  if (std::fflush(metrics_.get()) != 0) refuse_write({errno, std::generic_category()});
  events_->flush();
  flushed_ = std::chrono::steady_clock::now();
}

void RunFolder::sync() {
  flush();
  if (!on_disk_->sync()) refuse_write();
}

void RunFolder::refuse_write(std::error_code cause) const {
  refuse<Error>("cannot write {}: {}", (path_ / kMetricsFile).string(), cause.message());
}

}  // namespace lockstep::apps
