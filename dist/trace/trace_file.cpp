#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "lockstep/dist/trace/tracing.h"
#include "lockstep/tensor/file.h"

namespace lockstep::dist::detail {
namespace {

constexpr int kTraceFormat = 1;

// Host names and error messages need not be UTF-8.
std::string lenient_dump(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

nlohmann::json describe_rank(const RankInfo& rank, const Profile::Rank& times,
                             const TracePart* part) {
  nlohmann::json entry = {
      {"host", rank.host}, {"pid", rank.pid}, {"device", rank.device}, {"traced", part != nullptr}};
  if (part == nullptr) return entry;
  entry.update({{"contexts", part->contexts},
                {"context_bytes", part->context_bytes},
                {"dropped", part->dropped},
                {"clock_offset_ns", part->clock_offset_ns},
                {"clock_error_ns", part->clock_error_ns},
                {"loading", times.loading},
                {"computing", times.computing},
                {"transferring", times.transferring},
                {"waiting", times.waiting},
                {"other", times.other},
                {"bytes_sent", times.bytes_sent},
                {"additions", times.additions}});
  return entry;
}

nlohmann::json describe_job(const std::map<int, TracePart>& parts, const GroupInfo& info,
                            const std::string& failure) {
  std::map<int, RankTimes> by_rank;
  for (const auto& [rank, part] : parts) by_rank[rank] = part.times;
  const Profile profile = diagnose(by_rank, info);
  nlohmann::json ranks = nlohmann::json::array();
  for (int rank = 0; rank < info.settings.world_size; ++rank) {
    ranks.push_back(describe_rank(info.ranks[rank], profile.ranks[rank],
                                  parts.contains(rank) ? &parts.at(rank) : nullptr));
  }
  return {{"format", kTraceFormat},
          {"backend", to_string(info.backend)},
          {"reduces_on", info.reduces_on},
          {"failure", failure},
          {"steps", profile.steps},
          {"hidden", profile.hidden ? nlohmann::json(*profile.hidden) : nullptr},
          {"slowest_rank", profile.slowest_rank},
          {"cause", profile.cause},
          {"findings", profile.findings},
          {"ranks", ranks}};
}

std::string name_process(int rank, const RankInfo& info, const TracePart& part) {
  std::string name = fmt::format("rank {} on {} ({}", rank, info.host, info.device);
  if (!part.contexts.empty()) {
    name += fmt::format("; contexts on GPU {}", fmt::join(part.contexts, ", "));
  }
  return lenient_dump(
      {{"name", "process_name"}, {"ph", "M"}, {"pid", rank}, {"args", {{"name", name + ")"}}}});
}

}  // namespace

void write_trace_file(const std::filesystem::path& path, const std::map<int, TracePart>& parts,
                      const GroupInfo& info, const std::string& failure) {
  std::string head = R"({"traceEvents":[)";
  for (const auto& [rank, part] : parts) {
    head += (rank == 0 ? "\n" : ",\n") + name_process(rank, info.ranks[rank], part);
  }
  const std::string tail =
      "\n],\n\"lockstep\":" + lenient_dump(describe_job(parts, info, failure)) + "}\n";
  std::vector<std::string_view> pieces = {head};
  for (const auto& [rank, part] : parts) pieces.push_back(part.events);
  pieces.push_back(tail);
  write_file_atomically(path, pieces);
}

}  // namespace lockstep::dist::detail
