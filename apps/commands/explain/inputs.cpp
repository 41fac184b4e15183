#include "apps/commands/explain/inputs.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "apps/cli/command.h"
#include "apps/cli/refuse.h"
#include "lockstep/kernels/log.h"
#include "lockstep/tensor/file.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps::explain {
namespace {

using nlohmann::json;

constexpr size_t kLargestTraceBytes = size_t{1} << 30, kLongestMetricsLine = 64 << 10;
constexpr int kDeepestTraceNesting = 16, kReadableTraceFormat = 1;
constexpr double kLargestExactNumber = 9e15;

// Something is wrong with the contents; the caller says in which file.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

const json& member(const json& object, const char* key, bool (json::*is_right)() const noexcept,
                   const char* kind) {
  const auto found = object.find(key);
  if (found == object.end() || !(*found.*is_right)()) {
    refuse<Malformed>("\"{}\" is missing or is not {}", key, kind);
  }
  return *found;
}

std::string text_at(const json& object, const char* key) {
  return member(object, key, &json::is_string, "text");
}

const json& list_at(const json& object, const char* key) {
  return member(object, key, &json::is_array, "a list");
}

template <class T = int64_t>
T number_at(const json& object, const char* key, double low = 0,
            double high = kLargestExactNumber) {
  const double value = member(object, key, &json::is_number, "a number");
  if (value < low || value > high) refuse<Malformed>("\"{}\" cannot be {}", key, value);
  return static_cast<T>(value);
}

// Without nlohmann's error code, and without the bytes that it quotes.
std::string plain_reason(const std::exception& error) {
  const std::string_view what = error.what();
  const size_t start = what.starts_with('[') ? what.find("] ") + 2 : 0;
  return std::string(what.substr(start, std::min<size_t>(what.find("; last read") - start, 200)));
}

void add_line(Metrics& metrics, const json& line) {
  const int64_t step = number_at(line, "step");
  if (step <= metrics.steps) refuse<Malformed>("step {} follows step {}", step, metrics.steps);
  metrics.steps = step;
  if (!line.contains("loss")) refuse<Malformed>("\"loss\" is missing");
  const auto add = [&](const char* key, std::vector<Metrics::Point>& points) {
    const auto found = line.find(key);
    if (found == line.end() || found->is_null()) return;  // null stands for NaN and infinity.
    points.push_back({step, number_at<double>(line, key, -1e39, 1e39)});
  };
  add("loss", metrics.loss);
  add("test_loss", metrics.test_loss);
  add("test_accuracy", metrics.test_accuracy);
  if (line.contains("dropped")) ++metrics.dropped_steps;
}

Slice read_slice(const json& event) {
  const json& args = member(event, "args", &json::is_object, "an object");
  const auto optional = [&](const char* key, double low = 0) {
    return args.contains(key) ? number_at(args, key, low) : 0;
  };
  return {.name = text_at(event, "name"),
          .category = text_at(event, "cat"),
          .method = args.contains("method") ? text_at(args, "method") : "",
          .rank = number_at<int>(event, "pid", 0, INT32_MAX),
          .peer = args.contains("peer") ? number_at<int>(args, "peer", -1, INT32_MAX) : -1,
          .begin = number_at<double>(event, "ts"),
          .duration = number_at<double>(event, "dur"),
          .step = number_at(args, "step"),
          .sequence = optional("sequence", -1),
          .round = optional("round", -1),
          .offset = optional("offset"),
          .bytes = optional("bytes"),
          .additions = optional("additions"),
          .slices = optional("slices")};
}

TracedRank read_rank(const json& entry) {
  TracedRank rank{text_at(entry, "host"), text_at(entry, "device"), number_at(entry, "pid"),
                  member(entry, "traced", &json::is_boolean, "true or false")};
  if (!rank.traced) return rank;
  for (const json& gpu : list_at(entry, "contexts")) {
    if (!gpu.is_number_unsigned()) refuse<Malformed>("\"contexts\" must list GPUs by number");
    rank.contexts.push_back(gpu);
  }
  rank.context_bytes = number_at(entry, "context_bytes");
  rank.dropped = number_at(entry, "dropped");
  rank.clock_error_ns = number_at(entry, "clock_error_ns");
  rank.loading = number_at<double>(entry, "loading");
  rank.computing = number_at<double>(entry, "computing");
  rank.transferring = number_at<double>(entry, "transferring");
  rank.waiting = number_at<double>(entry, "waiting");
  rank.other = number_at<double>(entry, "other");
  rank.bytes_sent = number_at<double>(entry, "bytes_sent");
  rank.additions = number_at<double>(entry, "additions");
  return rank;
}

void read_job(const json& job, Trace& trace) {
  if (const auto format = number_at(job, "format"); format != kReadableTraceFormat) {
    refuse<Malformed>("it is in format {}, and this version of Lockstep reads format {}", format,
                      kReadableTraceFormat);
  }
  trace.backend = text_at(job, "backend");
  trace.reduces_on = text_at(job, "reduces_on");
  trace.failure = text_at(job, "failure");
  trace.steps = number_at(job, "steps");
  for (const json& finding : list_at(job, "findings")) trace.findings.push_back(finding);
  for (const json& rank : list_at(job, "ranks")) trace.ranks.push_back(read_rank(rank));
  if (trace.ranks.empty() || !trace.ranks[0].traced) refuse<Malformed>("rank 0 is missing");
  const auto last_rank = static_cast<int>(trace.ranks.size()) - 1;
  trace.slowest_rank = number_at<int>(job, "slowest_rank", 0, last_rank);
  for (const Slice& slice : trace.slices) {
    if (const int named = std::max(slice.rank, slice.peer); named > last_rank) {
      refuse<Malformed>("a slice names rank {}, but the last is rank {}", named, last_rank);
    }
  }
}

// Events are taken as they are parsed, so the whole file is never in memory as a tree.
Trace parse_trace(std::string_view text) {
  Trace trace;
  std::string section;
  const json rest = json::parse(text, [&](int depth, json::parse_event_t event, json& parsed) {
    if (depth > kDeepestTraceNesting) refuse<Malformed>("it is nested too deeply");
    if (depth == 1 && event == json::parse_event_t::key) section = parsed;
    if (depth != 2 || event != json::parse_event_t::object_end || section != "traceEvents") {
      return true;
    }
    if (text_at(parsed, "ph") == "X") trace.slices.push_back(read_slice(parsed));
    return false;
  });
  list_at(rest, "traceEvents");
  read_job(member(rest, "lockstep", &json::is_object, "an object"), trace);
  return trace;
}

}  // namespace

Metrics read_metrics(const std::filesystem::path& path) {
  const Bytes file = map_file(path);
  Metrics metrics;
  std::string_view rest = file.view();
  for (int64_t number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    const bool is_unfinished = line.size() == rest.size();
    rest.remove_prefix(line.size() + (is_unfinished ? 0 : 1));
    try {
      if (line.size() > kLongestMetricsLine) refuse<Malformed>("it is longer than 64 KiB");
      if (line.find_first_not_of(" \t\r") != line.npos) add_line(metrics, json::parse(line));
    } catch (const std::exception& error) {
      if (!is_unfinished || metrics.steps == 0) {
        refuse("{}, line {}: {}. Each line must be like {{\"step\": 1, \"loss\": 2.3}}",
               path.string(), number, plain_reason(error));
      }
      // A run that is still going, or was killed, ends like this.
      log_notice(
          fmt::format("{} is cut short in line {}, which is left out", path.string(), number));
    }
  }
  return metrics;
}

std::vector<dist::RankChange> read_rank_changes(const std::filesystem::path& path) {
  const Bytes file = map_file(path);
  std::vector<dist::RankChange> changes;
  std::string_view rest = file.view();
  for (int64_t number = 1; !rest.empty(); ++number) {
    const std::string_view text = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), text.size() + 1));
    try {
      if (text.size() > kLongestMetricsLine) refuse<Malformed>("it is longer than 64 KiB");
      if (text.find_first_not_of(" \t\r") == text.npos) continue;
      const json line = json::parse(text);
      const std::string event = text_at(line, "event");
      if (event != "left" && event != "joined") continue;
      const auto count = [&](const char* key) { return number_at<int>(line, key, 0, INT32_MAX); };
      changes.push_back({event, count("rank"), text_at(line, "host"), count("pid"),
                         text_at(line, "reason"), number_at(line, "step"), count("ranks"),
                         number_at<double>(line, "time", 0, 1e11),
                         number_at<double>(line, "seconds"), number_at(line, "generation")});
    } catch (const std::exception& error) {
      refuse("{}, line {}: {}. Remove the file to see the rest of the run", path.string(), number,
             plain_reason(error));
    }
  }
  return changes;
}

Trace read_trace(const std::filesystem::path& path) {
  const Bytes file = map_file(path);
  if (file.size() > kLargestTraceBytes) {
    refuse("{} has {} bytes, but a trace may have at most 1 GiB", path.string(), file.size());
  }
  const auto refuse_trace = [&](const char* verdict, const std::exception& error) {
    refuse("{} is {}: {}. Run again with --trace", path.string(), verdict, plain_reason(error));
  };
  try {
    return parse_trace(file.view());
  } catch (const json::parse_error& error) {
    refuse_trace(error.byte > file.size() ? "cut short" : "not JSON", error);
  } catch (const json::exception& error) {
    refuse_trace("damaged", error);
  } catch (const Malformed& error) {
    refuse_trace("not a trace that Lockstep can read", error);
  }
  return {};
}

BatchSize read_batch_size(const std::filesystem::path& checkpoint, const Trace& trace) try {
  Metadata saved = load_safetensors(checkpoint).metadata;
  const int64_t step = cli::parse_integer(saved["step"], 0, INT64_MAX);
  const auto is_later = [&](const Slice& slice) { return slice.step >= step; };
  if (std::none_of(trace.slices.begin(), trace.slices.end(), is_later)) return {};
  const std::string& exact = saved["run.exact mode"];  // "on, with micro-batches of 8"
  const std::string granule = exact == "off" ? "1" : exact.substr(exact.rfind(' ') + 1);
  return {cli::parse_integer(saved["run.batch size"], 1, INT32_MAX),
          cli::parse_integer(granule, 1, INT32_MAX)};
} catch (const InputError&) {
  return {};  // A prediction says that it had to do without.
}

}  // namespace lockstep::apps::explain
