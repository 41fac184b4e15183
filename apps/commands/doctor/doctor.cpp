// `lockstep doctor`: examines this machine, or the whole job, and prints the results.

#include "apps/commands/doctor/doctor.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "apps/commands/commands.h"

namespace lockstep::apps::doctor {
namespace {

void print_section(const std::string& title, const Rows& rows) {
  if (rows.empty()) return;
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  fmt::print("{}\n", title);
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) fmt::print("  {:{}}", row[i], widths[i]);
    fmt::print("  {}\n", row.back());
  }
  fmt::print("\n");
}

void print_findings(const Findings& findings) {
  fmt::print("Findings\n{}", findings.empty() ? "  None.\n" : "");
  for (const auto& [problem, remedy] : findings) fmt::print("  - {}\n    {}\n", problem, remedy);
}

void print_settings(const dist::Settings& settings) {
  Rows rows{{"setting", "value", "source"}};
  for (const auto& [name, value, source] : settings.entries) rows.push_back({name, value, source});
  print_section("Settings", rows);
}

// Each finding once, with the ranks that made it unless all did.
Findings merge_findings(const dist::ProcessGroup& group, const Findings& own) {
  Row packed;
  for (const auto& [problem, remedy] : own) packed.insert(packed.end(), {problem, remedy});
  const Rows gathered = gather_rows(group, packed);
  std::map<std::pair<std::string, std::string>, std::vector<size_t>> ranks_of;
  for (size_t rank = 0; rank < gathered.size(); ++rank) {
    const Row& row = gathered[rank];
    for (size_t i = 0; i + 1 < row.size(); i += 2) ranks_of[{row[i], row[i + 1]}].push_back(rank);
  }
  Findings merged;
  for (const auto& [finding, ranks] : ranks_of) {
    std::string who;
    for (const size_t rank : ranks) who += fmt::format("{}rank {}", who.empty() ? "" : ", ", rank);
    merged.push_back(
        {(ranks.size() < gathered.size() ? who + ": " : "") + finding.first, finding.second});
  }
  return merged;
}

void report_on_job(Findings own_findings) {
  const dist::ProcessGroup group = dist::init_process_group();
  const Examination ranks = examine_ranks(group);
  const Examination links = examine_links(group);
  const Examination kernels = examine_kernels(group);
  own_findings.insert(own_findings.end(), kernels.findings.begin(), kernels.findings.end());
  Findings findings = merge_findings(group, own_findings);
  if (group.rank() != 0) return;
  const dist::GroupInfo& info = group.info();
  print_section("Job", {{"back end", to_string(info.backend), info.backend_reason},
                        {"device", to_string(info.device), info.device_reason}});
  print_section("Ranks", ranks.rows);
  print_section("Ring links", links.rows);
  print_section("Fast kernels of rank 0", kernels.rows);
  findings.insert(findings.end(), ranks.findings.begin(), ranks.findings.end());
  findings.insert(findings.end(), links.findings.begin(), links.findings.end());
  print_findings(findings);
}

void report() {
  const dist::Settings settings = dist::read_settings();
  const Examination machine = examine_machine(settings);
  // Before the ranks meet: if they cannot, this is what the user needs to see.
  if (settings.rank == 0) {
    print_section(settings.world_size > 1 ? "Machine of rank 0" : "Machine", machine.rows);
    print_settings(settings);
  }
  if (settings.world_size > 1) return report_on_job(machine.findings);
  Findings findings = machine.findings;
  try {
    // Throws what a real run with these settings would.
    const Examination kernels = examine_kernels(dist::init_process_group());
    print_section("Fast kernels", kernels.rows);
    findings.insert(findings.end(), kernels.findings.begin(), kernels.findings.end());
  } catch (const Error&) {
    print_findings(findings);
    throw;
  }
  print_findings(findings);
}

}  // namespace
}  // namespace lockstep::apps::doctor

void lockstep::apps::add_doctor(cli::Command& parent) {
  cli::Command& command =
      parent.subcommand("doctor", "Check this machine, or under a launcher the whole job");
  command.runs_on_ranks();
  command.action(doctor::report);
}
