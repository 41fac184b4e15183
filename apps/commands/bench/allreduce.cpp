// `lockstep bench allreduce`: the time of an in-place f32 sum, called back to back.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "apps/commands/commands.h"
#include "lockstep/dist/process_group.h"

namespace lockstep::apps {
namespace {

struct AllReduceBench {
  std::vector<int64_t> sizes{8, 1 << 10, 64 << 10, 1 << 20, 25 << 20};
  double seconds = 0.3;
};

std::vector<int64_t> parse_byte_sizes(const std::string& list) {
  std::vector<int64_t> sizes;
  for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
    end = list.find(',', start);
    sizes.push_back(cli::parse_integer(list.substr(start, end - start), 0, int64_t{1} << 32));
    if (sizes.back() % 4 != 0) {
      throw InputError(fmt::format("{} bytes are no whole number of floats", sizes.back()));
    }
  }
  return sizes;
}

std::vector<double> sorted_call_seconds(const dist::ProcessGroup& group, const Tensor& data,
                                        int64_t calls) {
  using Clock = std::chrono::steady_clock;
  const bool on_gpu = data.device() == Device::cuda;
  std::vector<double> times(calls);
  for (double& seconds : times) {
    const auto start = Clock::now();
    group.all_reduce(data);
    if (on_gpu) synchronize(data.device());
    seconds = std::chrono::duration<double>(Clock::now() - start).count();
  }
  std::sort(times.begin(), times.end());
  return times;
}

void bench_all_reduce_size(const dist::ProcessGroup& group, int64_t bytes, double seconds) {
  const Tensor data = ones({bytes / 4}, DType::f32, group.device());
  group.all_reduce(data);
  const std::vector<float> sums = data.to_vector();
  if (std::count(sums.begin(), sums.end(), group.world_size()) != data.numel()) {
    throw Error(fmt::format("rank {} got a wrong sum at {} bytes", group.rank(), bytes));
  }
  data.zero_();  // Repeated sums of zeros stay finite.

  const double estimate = sorted_call_seconds(group, data, 7)[3];
  const Tensor agreed =
      tensor<int64_t>({static_cast<int64_t>(std::clamp(seconds / estimate, 15.0, 20000.0))});
  group.broadcast(agreed);
  const auto calls = agreed.item<int64_t>();
  const std::vector<double> times = sorted_call_seconds(group, data, calls);
  if (group.rank() != 0) return;
  fmt::print(
      "{{\"ranks\": {}, \"bytes\": {}, \"median_ms\": {:.5f}, \"p10_ms\": {:.5f}, \"p90_ms\": "
      "{:.5f}, \"calls\": {}, \"backend\": \"{}\", \"algorithm\": \"{}\", \"device\": \"{}\"}}\n",
      group.world_size(), bytes, 1e3 * times[calls / 2], 1e3 * times[calls / 10],
      1e3 * times[calls * 9 / 10], calls, to_string(group.info().backend),
      to_string(group.info().settings.algorithm), to_string(group.device()));
  std::fflush(stdout);
}

}  // namespace

void add_bench_allreduce(cli::Command& parent) {
  auto& command = parent.subcommand("allreduce", "Time an all-reduce: one JSON line per size");
  auto& bench = command.state<AllReduceBench>();
  command
      .custom("--bytes", "Sizes to time (default: 8 B, 1 KiB, 64 KiB, 1 MiB and 25 MiB)",
              [&bench](const std::string& list) { bench.sizes = parse_byte_sizes(list); })
      .value_name("N,N");
  command.flag("--seconds", bench.seconds, "Roughly how long to time each size").at_least(0);
  command.runs_on_ranks(2);
  command.action([&bench] {
    const auto group = dist::init_process_group();
    for (int64_t bytes : bench.sizes) bench_all_reduce_size(group, bytes, bench.seconds);
  });
}

}  // namespace lockstep::apps
