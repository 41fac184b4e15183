#include "apps/commands/explain/page.h"

#include <nlohmann/json.hpp>

#include "apps/commands/explain/excerpts.h"
#include "apps/commands/explain/findings.h"
#include "apps/commands/explain/what_if.h"

namespace lockstep::apps::explain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Band, step, mean, low, high)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Slice, name, category, method, rank, peer, begin, duration,
                                   sequence, round, offset, bytes, additions)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TracedRank, host, device, pid, traced, contexts, context_bytes,
                                   dropped, clock_error_ns, loading, computing, transferring,
                                   waiting, other, bytes_sent, additions)

namespace {

constexpr size_t kMostCurvePoints = 300;

nlohmann::json metrics_data(const Metrics& metrics) {
  return {{"steps", metrics.steps},
          {"loss", thin_out(metrics.loss, kMostCurvePoints)},
          {"test_loss", thin_out(metrics.test_loss, kMostCurvePoints)}};
}

nlohmann::json changes_data(const std::vector<dist::RankChange>& changes) {
  nlohmann::json rows = nlohmann::json::array();
  for (const dist::RankChange& change : changes) {
    rows.push_back({{"event", change.event},
                    {"rank", change.rank},
                    {"host", change.host},
                    {"pid", change.pid},
                    {"reason", change.reason},
                    {"step", change.step},
                    {"ranks", change.ranks},
                    {"time", change.time},
                    {"seconds", change.seconds}});
  }
  return rows;
}

nlohmann::json trace_data(const Trace& trace) {
  nlohmann::json excerpts = nlohmann::json::array();
  for (const Excerpt& excerpt : choose_excerpts(trace)) {
    nlohmann::json slices = nlohmann::json::array();
    for (const Slice* slice : excerpt.slices) slices.push_back(*slice);
    if (slices.empty()) continue;
    excerpts.push_back(
        {{"label", excerpt.label}, {"is_whole", excerpt.is_whole}, {"slices", std::move(slices)}});
  }
  return {{"backend", trace.backend},
          {"backend_hides_transfers", trace.backend_hides_transfers()},
          {"failure", trace.failure},
          {"steps", trace.steps},
          {"slowest_rank", trace.slowest_rank},
          {"ranks", trace.ranks},
          {"excerpts", std::move(excerpts)}};
}

}  // namespace

std::string render_page(const Run& run) {
  const nlohmann::json data = {{"name", run.name},
                               {"findings", findings_of(run)},
                               {"changes", changes_data(run.changes)},
                               {"what_if", what_if_data(run)},
                               {"metrics", run.metrics ? metrics_data(*run.metrics) : nullptr},
                               {"trace", run.trace ? trace_data(*run.trace) : nullptr}};
  std::string page(kPageBeforeData);
  // With no '<' in it, no text can end the script element or start a comment.
  for (const char c : data.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)) {
    c == '<' ? page += "\\u003c" : page += c;
  }
  return page.append(kPageAfterData);
}

}  // namespace lockstep::apps::explain
