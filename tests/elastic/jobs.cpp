#include "tests/elastic/jobs.h"

#include <fmt/format.h>

namespace lockstep::test {

void ElasticJob::start(int ranks, const std::map<int, Env>& own,
                       const std::vector<const Machine*>& place) {
  for (int rank = 0; rank < ranks; ++rank) {
    Env env = rank_env(rank, ranks, port_, env_ + (own.contains(rank) ? own.at(rank) : Env()));
    if (!place.empty()) env["MASTER_ADDR"] = "10.0.0.1";
    processes_.emplace_back(place.empty() ? command_ : place[rank]->within(command_), env);
  }
}

Process& ElasticJob::join(const Env& own, const Args& more, const Machine* place) {
  std::string address;
  EXPECT_TRUE(eventually([&] {
    for (Process& process : processes_) {
      const std::string text = process.err();
      const size_t at = text.rfind("--join tcp://"), end = text.find('\n', at);
      if (end != text.npos && process.running()) address = text.substr(at + 7, end - at - 7);
    }
    return !address.empty();
  })) << log();
  return processes_.emplace_back(place ? place->within(command_ + more) : command_ + more,
                                 env_ + Env{{"LOCKSTEP_JOIN", address}} + own);
}

std::string ElasticJob::log() const {
  std::string text;
  for (const Process& process : processes_)
    text += fmt::format("---- {}\n{}", process.pid(), process.err());
  return text;
}

bool ElasticJob::wait_for(std::string_view text) const {
  return eventually([&] { return log().find(text) != std::string::npos; });
}

Network::Network(int count) {
  EXPECT_TRUE(switch_.shell("ip link add hub type bridge; ip link set hub up"));
  for (int i = 0; i < count; ++i) {
    const Machine& machine = machines_.emplace_back(fmt::format("machine{}", i), &switch_);
    EXPECT_TRUE(switch_.shell(
        fmt::format("ip link set wire down; ip link set wire name port{0}; ip link set port{0} "
                    "master hub up",
                    i)));
    EXPECT_TRUE(machine.shell(fmt::format("ip address add 10.0.0.{}/24 dev wire", i + 1)));
  }
}

void Network::set_cut(int machine, bool is_cut) const {
  EXPECT_TRUE(switch_.shell(
      fmt::format("ip link set port{} {}", machine, is_cut ? "nomaster" : "master hub")));
}

size_t occurrences(std::string_view text, std::string_view part) {
  size_t count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != text.npos; ++at) ++count;
  return count;
}

testing::AssertionResult same_run(const std::filesystem::path& actual,
                                  const std::filesystem::path& expected) {
  for (const char* name : {"model.safetensors", "checkpoint.safetensors", "metrics.jsonl"}) {
    if (!exists(actual / name) || read_file(actual / name) != read_file(expected / name))
      return testing::AssertionFailure() << name << " differs, or is missing";
  }
  return testing::AssertionSuccess();
}

}  // namespace lockstep::test
