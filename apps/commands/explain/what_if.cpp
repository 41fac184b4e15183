#include "apps/commands/explain/what_if.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "apps/cli/command.h"
#include "apps/cli/refuse.h"
#include "apps/commands/explain/measurements.h"

namespace lockstep::apps::explain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Scenario, ranks, gbit, latency_us, bucket_mb, algorithm,
                                   batch_grows)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StepCall, op, bytes, ready, is_bucket, blocks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Measurements, traced, steps, rows, granule, step, loading,
                                   forward, backward, update, other, last_pass, copy_per_byte,
                                   poll_gap, calls)

namespace {

using nlohmann::ordered_json;

double real_between(const std::string& text, double low, double high) {
  const double value = cli::parse_real(text);
  if (value < low || value > high) refuse("must be from {:g} to {:g}, but got {}", low, high, text);
  return value;
}

double bucket_size(const std::string& text, const Measurements& measured) {
  const double total = measured.bucket_bytes() / (1 << 20), size = cli::parse_real(text);
  if (total == 0)
    refuse(
        "cannot be changed, since the traced step all-reduces no buckets. In exact mode, trace "
        "again with another --bucket-mb");
  if (size < total / kMostPredictedBuckets) {
    refuse("must cut {:.3g} MiB of gradients into at most {} buckets, but got {}", total,
           kMostPredictedBuckets, text);
  }
  return size;
}

void set_key(Scenario& scenario, const std::string& key, const std::string& value,
             const Measurements& measured) {
  if (key == "ranks") {
    scenario.ranks = static_cast<int>(cli::parse_integer(value, 1, kMostPredictedRanks));
  } else if (key == "gbit") {
    scenario.gbit = real_between(value, kLeastGbit, kMostGbit);
  } else if (key == "latency-us") {
    scenario.latency_us = real_between(value, 0, kMostLatencyUs);
  } else if (key == "bucket-mb") {
    scenario.bucket_mb = bucket_size(value, measured);
  } else if (key == "algorithm") {
    if (std::count(kPredictedAlgorithms.begin(), kPredictedAlgorithms.end(), value) == 0) {
      refuse("must be one of {}, but got \"{}\"", fmt::join(kPredictedAlgorithms, ", "), value);
    }
    scenario.algorithm = value;
  } else if (key == "batch") {
    if (value != "same" && value != "grows") refuse("must be same or grows, but got \"{}\"", value);
    scenario.batch_grows = value == "grows";
  } else {
    refuse("is not a key. Use ranks, gbit, latency-us, bucket-mb, algorithm or batch");
  }
}

std::string without_spaces_around(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(' ') + 1));
}

Scenario parse_scenario(std::string_view rest, const Measurements& measured) {
  Scenario scenario = measured.traced;
  std::set<std::string> given;
  while (!rest.empty()) {
    const std::string_view item = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), item.size() + 1));
    const size_t equals = item.find('=');
    const std::string key = without_spaces_around(item.substr(0, equals));
    if (equals == item.npos || key.empty()) {
      refuse("--what-if takes pairs such as ranks=8,gbit=2.5, but got \"{}\"", item);
    }
    try {
      if (!given.insert(key).second) refuse("is given twice");
      set_key(scenario, key, without_spaces_around(item.substr(equals + 1)), measured);
    } catch (const InputError& error) {
      refuse("--what-if: {} {}", key, error.what());
    }
  }
  return scenario;
}

std::vector<std::string> assumptions_of(const Measurements& measured) {
  std::vector<std::string> said = {
      fmt::format("This is a prediction, from {} traced step{} on {} ranks. The model has been "
                  "checked against real runs on 2 ranks only; larger counts are unchecked.",
                  measured.steps, measured.steps == 1 ? "" : "s", measured.traced.ranks),
      "Every rank computes as fast as the busiest traced one, and none is late. Traced ranks that "
      "shared cores make that too slow.",
      "Every rank has a link of its own, which carries data at the full bandwidth both ways at "
      "once. No switch is ever crowded.",
      "Loading, forward and backward take time in proportion to a rank's rows, which flatters "
      "small shares. The update and all else take as long as in the trace.",
      measured.rows == 0
          ? "No checkpoint of this run gives the batch's size, so it is taken to split evenly "
            "among any number of ranks. More ranks than rows would not help."
          : fmt::format("The batch of {} rows is shared out {}, so at most {} ranks have work, "
                        "unless it grows.",
                        measured.rows,
                        measured.granule == 1
                            ? "row by row"
                            : fmt::format("in micro-batches of {}", measured.granule),
                        (measured.rows - 1) / measured.granule + 1)};
  if (measured.bucket_bytes() > 0) {
    said.emplace_back(
        "Buckets of another size fill evenly between the traced ones, and may be cut anywhere. "
        "Real ones end where a parameter does.");
  }
  if (measured.poll_gap > 0) {
    said.push_back(fmt::format(
        "As in the trace, the ranks have no progress thread, so during backward a collective makes "
        "at most one hop for each op, about {:.3g} ms there. Trace with LOCKSTEP_PROGRESS=thread "
        "and a core to spare to predict for machines that have one.",
        measured.poll_gap / 1e3));
  }
  const auto any_call = [&](auto test) {
    return std::any_of(measured.calls.begin(), measured.calls.end(), test);
  };
  if (any_call([](const StepCall& call) { return call.op == "exchange"; })) {
    said.emplace_back(
        "An exchange, as in exact mode, deals the same bytes out evenly among all ranks. The "
        "algorithm applies only to all-reduces.");
  }
  if (!any_call([](const StepCall& call) { return call.bytes >= kBytesThatShowBandwidth; })) {
    said.emplace_back(
        "The traced messages are under 64 KiB, too short to tell the bandwidth well.");
  }
  return said;
}

double in_ms(double microseconds) { return std::round(microseconds * 1e3) / 1e6; }

ordered_json describe_measured(const Measurements& measured) {
  ordered_json described = {
      {"step_ms", in_ms(measured.step)},   {"ranks", measured.traced.ranks},
      {"gbit", measured.traced.gbit},      {"latency_us", measured.traced.latency_us},
      {"rows_ms", in_ms(measured.work())}, {"fixed_ms", in_ms(measured.update + measured.other)}};
  if (measured.rows > 0) {
    described["rows"] = measured.rows;
    described["row_ms"] = in_ms(measured.work() / measured.most_rows(measured.traced.ranks));
  }
  return described;
}

}  // namespace

std::string answer_what_if(const Run& run, const std::string& question) {
  const Measurements measured = measure(run);
  const Scenario scenario = parse_scenario(question, measured);
  const Prediction prediction = predict(measured, scenario);
  const std::vector<double> gains = speed_ups(measured, scenario);
  ordered_json calls = ordered_json::array();
  for (const auto& [call, cost, ready, end] : prediction.calls) {
    calls.push_back({{"op", call.op},
                     {"bytes", std::round(call.bytes)},
                     {"algorithm", cost.method},
                     {"hops", cost.hops},
                     {"link_bytes", std::round(cost.sent)},
                     {"ready_ms", in_ms(ready)},
                     {"end_ms", in_ms(end)}});
  }
  const ordered_json answer = {
      {"step_ms", in_ms(prediction.step)},
      {"computing_ms", in_ms(prediction.computing)},
      {"speed_up", std::round(gains[scenario.ranks - 1] * 1e6) / 1e6},
      {"enough_ranks", enough_ranks(gains)},
      {"ranks", scenario.ranks},
      {"gbit", scenario.gbit},
      {"latency_us", scenario.latency_us},
      {"bucket_mb", scenario.bucket_mb > 0 ? ordered_json(scenario.bucket_mb) : nullptr},
      {"algorithm", scenario.algorithm},
      {"batch", scenario.batch_grows ? "grows" : "same"},
      {"measured", describe_measured(measured)},
      {"calls", std::move(calls)},
      {"assumptions", assumptions_of(measured)}};
  return answer.dump();
}

nlohmann::json what_if_data(const Run& run) try {
  const Measurements measured = measure(run);
  return {{"measured", measured},
          {"algorithms", kPredictedAlgorithms},
          {"assumptions", assumptions_of(measured)}};
} catch (const InputError& error) {
  return {{"refusal", error.what()}};
}

}  // namespace lockstep::apps::explain
