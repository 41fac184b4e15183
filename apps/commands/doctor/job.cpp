#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "apps/commands/doctor/doctor.h"
#include "lockstep/kernels/gpu.h"

namespace lockstep::apps::doctor {
namespace {

constexpr int64_t kBandwidthBytes = 4 << 20;
constexpr int kLatencyRounds = 21;
constexpr int kBandwidthRounds = 5;
// A link is called slow when the best of its kind is this many times faster.
constexpr double kSlowLinkFactor = 5;

// The median time for `bytes` to go from one rank to the other, and one byte back.
double round_trip_seconds(const dist::ProcessGroup& group, int from, int to, int64_t bytes,
                          int rounds) {
  const Tensor message = zeros({bytes}, DType::u8, group.device());
  const Tensor reply = zeros({1}, DType::u8, group.device());
  std::vector<double> times;
  for (int round = 0; round < rounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    if (group.rank() == from) {
      group.send(message, to);
      group.recv(reply, to);
    } else {
      group.recv(message, from);
      group.send(reply, from);
    }
    synchronize(group.device());
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

struct RingLink {
  int from, to;
  bool crosses_machines;
  double latency, bytes_per_second;
};

// One link at a time, so that none slows another.
std::vector<RingLink> measure_ring(const dist::ProcessGroup& group) {
  std::vector<RingLink> links;
  for (int from = 0; from < group.world_size(); ++from) {
    const int to = (from + 1) % group.world_size();
    const Tensor figures = zeros({2});
    if (group.rank() == from || group.rank() == to) {
      float* values = figures.data<float>();
      values[0] = static_cast<float>(round_trip_seconds(group, from, to, 1, kLatencyRounds) / 2);
      values[1] = static_cast<float>(
          kBandwidthBytes / round_trip_seconds(group, from, to, kBandwidthBytes, kBandwidthRounds));
    }
    group.broadcast(figures, from);
    const auto& ranks = group.info().ranks;
    links.push_back({from, to, ranks[from].machine != ranks[to].machine, figures.data<float>()[0],
                     figures.data<float>()[1]});
  }
  return links;
}

std::string own_contexts(const dist::ProcessGroup& group) {
  zeros({1}, DType::f32, group.device());  // Starts the GPU, as training would.
  std::string list;
  for (const int card : gpu::devices_with_context()) {
    list += fmt::format("{}cuda:{}", list.empty() ? "" : ",", card);
  }
  return list.empty() ? "none" : list;
}

std::string own_card(const dist::ProcessGroup& group) {
  if (group.device() == Device::cpu) return "";
  return gpu::survey().cards.at(gpu::selected().value()).uuid;
}

}  // namespace

Rows gather_rows(const dist::ProcessGroup& group, const Row& own) {
  std::string packed;
  for (const std::string& cell : own) packed += cell + '\0';
  Rows rows;
  for (const std::string& text : group.all_gather_text(packed)) {
    Row& row = rows.emplace_back();
    for (size_t start = 0; start < text.size(); start += row.back().size() + 1) {
      row.emplace_back(text.c_str() + start);
    }
  }
  return rows;
}

Examination examine_ranks(const dist::ProcessGroup& group) {
  enum { kContexts, kThreads, kCard };
  const Rows told =
      gather_rows(group, {own_contexts(group), std::to_string(num_threads()), own_card(group)});
  Examination seen{.rows = {{"rank", "host", "process", "device", "contexts", "threads"}}};
  for (int rank = 0; rank < group.world_size(); ++rank) {
    const dist::RankInfo& info = group.info().ranks[rank];
    const Row& own = told[rank];
    seen.rows.push_back({std::to_string(rank), info.host, std::to_string(info.pid), info.device,
                         own.at(kContexts), own.at(kThreads)});
    if (own[kContexts] != "none" && own[kContexts] != info.device) {
      seen.findings.push_back({fmt::format("rank {} computes on {} but has contexts on {}.", rank,
                                           info.device, own[kContexts]),
                               "Start the job with `lockstep run --isolate-gpus`."});
    }
    int owner = 0;
    while (told[owner].at(kCard) != own.at(kCard)) ++owner;
    if (owner != rank && !own[kCard].empty()) {
      seen.findings.push_back(
          {fmt::format("rank {} shares a GPU with rank {}, which rules out NCCL.", rank, owner),
           "Start one rank per GPU: `lockstep run --nproc-per-node gpu`."});
    }
  }
  if (group.info().ranks.back().machine > 0 && group.info().settings.token.empty()) {
    seen.findings.push_back(
        {"The job spans machines, and has no token.",
         "Set LOCKSTEP_TOKEN to one secret on all, so that no stranger joins."});
  }
  return seen;
}

Examination examine_links(const dist::ProcessGroup& group) {
  const std::vector<RingLink> links = measure_ring(group);
  double best[2] = {};
  for (const RingLink& link : links) {
    best[link.crosses_machines] = std::max(best[link.crosses_machines], link.bytes_per_second);
  }
  Examination seen{.rows = {{"link", "path", "latency", "bandwidth"}}};
  for (const RingLink& link : links) {
    const std::string name = fmt::format("rank {} -> rank {}", link.from, link.to);
    seen.rows.push_back({name, link.crosses_machines ? "network" : "same machine",
                         fmt::format("{:.1f} us", link.latency * 1e6),
                         fmt::format("{:.1f} MB/s", link.bytes_per_second / 1e6)});
    const double factor = best[link.crosses_machines] / link.bytes_per_second;
    if (factor < kSlowLinkFactor) continue;
    seen.findings.push_back(
        {fmt::format("The link {} is {:.0f} times slower than the best; a ring runs at the pace "
                     "of its slowest link.",
                     name, factor),
         link.crosses_machines ? "Check that --master-addr is on the fast network."
                               : "Look for other work on that machine's cores."});
  }
  return seen;
}

}  // namespace lockstep::apps::doctor
