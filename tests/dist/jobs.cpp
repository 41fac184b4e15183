#include "tests/dist/jobs.h"

#include <arpa/inet.h>

#include <set>
#include <sstream>

namespace lockstep::test {
namespace {

const std::string kFindSystemTools = "PATH=$PATH:/usr/sbin:/sbin; set -e; ";

Args machine_keeper(const std::string& name, const Machine* neighbour) {
  const Args stay{
      "sh", "-c",
      kFindSystemTools + "hostname " + name + "; ip link set lo up; echo up; exec sleep 600"};
  if (neighbour == nullptr) return Args{"unshare", "-Urnmu"} + stay;
  return neighbour->within(Args{"unshare", "-nmu"} + stay);
}

std::string address_from_hex(const std::string& hex) {
  uint32_t words[4] = {};
  for (size_t i = 0; i < hex.size() / 8; ++i)
    words[i] = std::stoul(hex.substr(8 * i, 8), nullptr, 16);
  char text[64] = "";
  return inet_ntop(hex.size() == 8 ? AF_INET : AF_INET6, words, text, sizeof text);
}

}  // namespace

Args scenario(Args words) { return Args{program("dist_rank")} + words; }

Args operator+(Args first, const Args& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Env operator+(Env first, const Env& second) {
  for (const auto& [name, value] : second) first[name] = value;
  return first;
}

testing::AssertionResult succeeded(const Outcome& outcome, Phrases in_output) {
  if (outcome.code != 0) return testing::AssertionFailure() << outcome;
  return contains(outcome.out, in_output);
}

testing::AssertionResult all_succeeded(const std::vector<Outcome>& outcomes, Phrases in_output) {
  for (size_t rank = 0; rank < outcomes.size(); ++rank) {
    if (auto result = succeeded(outcomes[rank], in_output); !result)
      return result << " on rank " << rank;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult failed(const Outcome& outcome, Phrases in_error, int code) {
  if (outcome.code != code) return testing::AssertionFailure() << outcome;
  return contains(outcome.err, in_error);
}

std::vector<std::string> listening_addresses(pid_t pid) {
  const std::filesystem::path process = "/proc/" + std::to_string(pid);
  std::set<std::string> sockets;
  for (const auto& entry : std::filesystem::directory_iterator(process / "fd")) {
    std::error_code closed_meanwhile;
    sockets.insert(read_symlink(entry.path(), closed_meanwhile));
  }
  std::vector<std::string> addresses;
  for (const char* table : {"net/tcp", "net/tcp6"}) {
    if (!exists(process / table)) continue;
    std::istringstream lines(read_file(process / table));
    for (std::string line; std::getline(lines, line);) {
      std::istringstream words(line);
      std::string cells[10];
      for (std::string& cell : cells) words >> cell;
      if (cells[3] != "0A" || !sockets.contains("socket:[" + cells[9] + "]")) continue;
      addresses.push_back(address_from_hex(cells[1].substr(0, cells[1].find(':'))));
    }
  }
  return addresses;
}

std::string Machine::problem() {
  if (!find_tool("unshare") || !find_tool("nsenter"))
    return "unshare and nsenter are not installed";
  const Outcome trial =
      run({"unshare", "-Urnmu", "sh", "-c",
           kFindSystemTools + "hostname a; ip link add one type veth peer name two"});
  return trial.code == 0 ? "" : "network namespaces cannot be made here: " + trial.err;
}

Machine::Machine(const std::string& name, Machine* neighbour)
    : keeper_(machine_keeper(name, neighbour)) {
  if (!keeper_.wait_for_output("up\n")) throw std::runtime_error(keeper_.err());
  if (neighbour == nullptr) return;
  EXPECT_TRUE(neighbour->shell("ip link add wire type veth peer name wire netns " +
                               std::to_string(keeper_.pid()) + "; ip link set wire up"));
  EXPECT_TRUE(shell("ip link set wire up"));
}

Args Machine::within(const Args& command) const {
  return Args{"nsenter", "-t", std::to_string(keeper_.pid()), "-U", "-n",
              "-m",      "-u", "--preserve-credentials"} +
         command;
}

testing::AssertionResult Machine::shell(const std::string& script) const {
  return succeeded(run(within({"sh", "-c", kFindSystemTools + script})));
}

}  // namespace lockstep::test
