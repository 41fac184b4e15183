#include "apps/commands/explain/findings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "apps/commands/explain/excerpts.h"

namespace lockstep::apps::explain {
namespace {

using Findings = std::vector<std::string>;

void judge_loss(const Metrics& metrics, Findings& findings) {
  if (metrics.dropped_steps > 0) {
    findings.push_back(fmt::format(
        "{} of {} steps changed nothing: the loss or a gradient was not finite, or the batch had "
        "no weight. Try a lower learning rate, or --clip.",
        metrics.dropped_steps, metrics.steps));
  }
  if (metrics.loss.size() < 2) return;
  const std::vector<Band> tenths = thin_out(metrics.loss, 10);
  const double first = tenths.front().mean, last = tenths.back().mean;
  const bool fell = last < first - 0.02 * std::abs(first);
  findings.push_back(
      fmt::format("The loss {} {:.4g} to {:.4g}, comparing the first and last tenths of the run.{}",
                  fell ? "fell from" : "went from", first, last,
                  fell ? "" : " That is no real gain: try more steps, or another learning rate."));
}

void judge_test_loss(const Metrics& metrics, Findings& findings) {
  if (metrics.test_loss.empty()) return;
  const Metrics::Point last = metrics.test_loss.back();
  const Metrics::Point best =
      *std::min_element(metrics.test_loss.begin(), metrics.test_loss.end(),
                        [](const auto& a, const auto& b) { return a.value < b.value; });
  std::string finding = fmt::format("On held-out data the loss ended at {:.4g}", last.value);
  if (!metrics.test_accuracy.empty()) {
    finding += fmt::format(", with {:.2f}% right", 100 * metrics.test_accuracy.back().value);
  }
  if (last.value > best.value + 0.1 * std::abs(best.value)) {
    finding += fmt::format(". It was {:.4g} at step {}, so the model may be overfitting",
                           best.value, best.step);
  }
  findings.push_back(finding + ".");
}

std::string who_reduces(const Trace& trace) {
  if (trace.ranks.size() == 1) return "There is one rank, so nothing is sent and nothing reduced.";
  const std::string place = fmt::format("The reduction ran on {}.", trace.reduces_on);
  if (trace.backend_hides_transfers()) return "Every rank takes part in each all-reduce. " + place;
  const auto adders = std::count_if(trace.ranks.begin(), trace.ranks.end(),
                                    [](const TracedRank& rank) { return rank.additions > 0; });
  if (adders < 2) return place;
  return fmt::format("No rank is the main one: {} of the {} ranks did the additions. {}", adders,
                     trace.ranks.size(), place);
}

void judge_contexts(const Trace& trace, Findings& findings) {
  bool any = false, stray = false;
  for (size_t rank = 0; rank < trace.ranks.size(); ++rank) {
    for (const int gpu : trace.ranks[rank].contexts) {
      any = true;
      if (trace.ranks[rank].device == fmt::format("cuda:{}", gpu)) continue;
      stray = true;
      findings.push_back(fmt::format(
          "Rank {} works on {}, yet holds a context, and so memory, on GPU {}. Other CUDA code in "
          "the program made it; lockstep run --isolate-gpus prevents that.",
          rank, trace.ranks[rank].device, gpu));
    }
  }
  if (any && !stray) findings.emplace_back("Each rank holds a context on its own GPU only.");
}

void note_missing_ranks(const Trace& trace, Findings& findings) {
  std::vector<size_t> missing;
  for (size_t rank = 0; rank < trace.ranks.size(); ++rank) {
    if (!trace.ranks[rank].traced) missing.push_back(rank);
  }
  if (missing.empty()) return;
  findings.push_back(fmt::format(
      "No trace came from rank {}, so time spent waiting for {} is shown as transferring.",
      fmt::join(missing, ", rank "), missing.size() > 1 ? "them" : "it"));
}

void sum_up_changes(const std::vector<dist::RankChange>& changes, Findings& findings) {
  if (changes.empty()) return;
  int64_t left = 0;
  double seconds = 0, last_time = -1;
  for (const dist::RankChange& change : changes) {
    left += change.event == "left";
    if (change.time != last_time) seconds += change.seconds;  // Those of one regrouping share it.
    last_time = change.time;
  }
  findings.push_back(fmt::format(
      "{} rank{} left and {} joined on the way, which held training up for {:.2f} s in all.", left,
      left == 1 ? "" : "s", std::ssize(changes) - left, seconds));
}

}  // namespace

std::vector<std::string> findings_of(const Run& run) {
  Findings findings;
  sum_up_changes(run.changes, findings);
  if (run.trace) {
    note_missing_ranks(*run.trace, findings);
    findings.insert(findings.end(), run.trace->findings.begin(), run.trace->findings.end());
    findings.push_back(who_reduces(*run.trace));
    judge_contexts(*run.trace, findings);
  }
  if (run.metrics) {
    judge_loss(*run.metrics, findings);
    judge_test_loss(*run.metrics, findings);
  }
  if (!run.trace) {
    findings.emplace_back("There is no trace. Train with --trace DIR to see the ranks at work.");
  }
  return findings;
}

}  // namespace lockstep::apps::explain
