// What a process concludes from its environment and from a caller's arguments, with no other rank.
#include <fmt/format.h>

#include <sstream>

#include "lockstep/dist/os/text.h"
#include "lockstep/dist/process_group.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "tests/dist/jobs.h"

namespace lockstep::test {
namespace {

using dist::detail::InitMethod;

// Sets "A=1 B=2" for as long as it lives.
class Variables {
 public:
  explicit Variables(const std::string& assignments) {
    std::istringstream words(assignments);
    for (std::string word; words >> word;) {
      names_.push_back(word.substr(0, word.find('=')));
      setenv(names_.back().c_str(), word.c_str() + names_.back().size() + 1, 1);
    }
  }
  ~Variables() {
    for (const std::string& name : names_) unsetenv(name.c_str());
  }

 private:
  std::vector<std::string> names_;
};

std::string conclusion_from(const std::string& assignments, const dist::Options& options = {}) {
  const TempDir folder;
  const Variables variables(assignments + " TMPDIR=" + folder.path().string());
  const dist::Settings settings = dist::read_settings(options);
  const std::string who = fmt::format("{} {}/{} local {}", settings.launcher, settings.rank,
                                      settings.world_size, settings.local_rank.value_or(-1));
  if (settings.world_size == 1) return who;
  const InitMethod method = dist::detail::choose_init_method(settings);
  const char* const kinds[] = {"at", "store", "file", "mpi"};
  const std::string how = fmt::format("{} {}", who, kinds[static_cast<int>(method.kind)]);
  return method.port > 0 ? fmt::format("{} {} {}", how, method.host, method.port) : how;
}

const std::string kSbatch = "SLURM_JOB_ID=100 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 ";
const std::string kSrun = kSbatch +
                          "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_ID=0 "
                          "SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[01-02] ";
const std::string kOpenMpi =
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 ";
const std::string kByHand = "RANK=2 WORLD_SIZE=3 MASTER_ADDR=head MASTER_PORT=1234 ";

TEST(Settings, EachLaunchersEnvironmentIsUnderstood) {
  const std::string table[][2] = {
      {"", " 0/1 local -1"},
      {kSbatch, " 0/1 local -1"},
      {"WORLD_SIZE=1", "environment 0/1 local -1"},
      {kSrun, "srun 5/8 local 1 at n01 23700"},
      {kSrun + "SLURM_STEP_ID=1", "srun 5/8 local 1 at n01 23701"},
      {kSrun + "SLURM_STEP_NUM_NODES=1", "srun 5/8 local 1 file"},
      {kSrun + "MASTER_ADDR=n01-ib MASTER_PORT=4000", "srun 5/8 local 1 at n01-ib 4000"},
      {kSrun + "WORLD_SIZE=8", "srun 5/8 local 1 at n01 23700"},
      {kSrun + "PMI_RANK=5 PMI_SIZE=8", "srun 5/8 local 1 at n01 23700"},
      {kSrun + kOpenMpi, "mpirun 1/4 local 1 mpi"},
      {kSrun + kByHand + "LOCAL_RANK=0 TORCHELASTIC_USE_AGENT_STORE=True",
       "torchrun 2/3 local 0 store head 1234"},
      {kByHand + "TORCHELASTIC_USE_AGENT_STORE=False", "torchrun 2/3 local -1 at head 1234"},
      {kByHand + "TORCHELASTIC_USE_AGENT_STORE=False LOCKSTEP_LAUNCHER_CHANNEL=9:9",
       "lockstep 2/3 local -1 at head 1234"},
      {kByHand + "TORCHELASTIC_USE_AGENT_STORE=True LOCKSTEP_LAUNCHER_CHANNEL=9:9",
       "torchrun 2/3 local -1 store head 1234"},
      {kSbatch + "SLURM_STEP_NUM_TASKS=1", "srun 0/1 local 0"},
      {kSbatch + "SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=4000", " 0/1 local -1"},
      {kSrun + "SLURM_PTY_PORT=4000", "srun 5/8 local 1 at n01 23700"},
      {kByHand + "LOCKSTEP_INIT_METHOD=tcp://[::1]:99", "environment 2/3 local -1 at ::1 99"},
      {kOpenMpi + "OMPI_COMM_WORLD_LOCAL_SIZE=4", "mpirun 1/4 local 1 file"},
      {kOpenMpi + "MASTER_ADDR=head MASTER_PORT=1234", "mpirun 1/4 local 1 at head 1234"},
      {"PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", "mpiexec 1/2 local 1 file"}};
  for (const auto& [variables, expected] : table)
    EXPECT_EQ(conclusion_from(variables), expected) << variables;
  EXPECT_EQ(conclusion_from(kSrun, {.init_method = "tcp://head:7", .rank = 0, .world_size = 2}),
            "program 0/2 local -1 at head 7");
}

TEST(Settings, AWrongValueIsNamedWithItsSource) {
  const std::string table[][3] = {
      {"RANK=4 WORLD_SIZE=4", "RANK=4", "WORLD_SIZE=4"},
      {"RANK=1", "RANK=1", "WORLD_SIZE is not"},
      {"WORLD_SIZE=2", "WORLD_SIZE=2", "RANK is not"},
      {"RANK=one WORLD_SIZE=2", "RANK=one", "whole number"},
      {"RANK=0 WORLD_SIZE=99999999999", "WORLD_SIZE=99999999999", "4096"},
      {"RANK=0 WORLD_SIZE=2", "MASTER_ADDR and MASTER_PORT are not set", "lockstep run"},
      {kByHand + "LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", "LOCAL_RANK=2", "LOCAL_WORLD_SIZE=2"},
      {kByHand + "LOCAL_WORLD_SIZE=4", "LOCAL_WORLD_SIZE=4", "WORLD_SIZE=3"},
      {kByHand + "MASTER_PORT=70000", "MASTER_PORT=70000", "65535"},
      {kSrun + "WORLD_SIZE=2", "WORLD_SIZE=2", "SLURM_STEP_NUM_TASKS=8"},
      {kSrun + "SLURM_STEP_NODELIST=n[01", "SLURM_STEP_NODELIST=n[01", "MASTER_ADDR"},
      {"LOCKSTEP_BACKEND=udp", "LOCKSTEP_BACKEND=udp", "auto, tcp, shm, nccl, mpi"},
      {"LOCKSTEP_TIMEOUT=nan", "LOCKSTEP_TIMEOUT=nan", "number"},
      {"LOCKSTEP_TIMEOUT=0.01", "LOCKSTEP_TIMEOUT=0.01", "at least 0.5"},
      {"LOCKSTEP_THREADS=0", "LOCKSTEP_THREADS=0", "from 1"},
      {"LOCKSTEP_DEVICES=1,,2", "LOCKSTEP_DEVICES=1,,2", "1,2"},
      {"LOCKSTEP_INIT_METHOD=tcp://::1:80", "tcp://::1:80", "brackets"}};
  for (const auto& row : table) {
    EXPECT_TRUE(throws([&] { conclusion_from(row[0]); }, {row[1], row[2]})) << row[0];
  }
}

TEST(Settings, OptionsBeatVariablesAndEachSourceIsListed) {
  const Variables variables(
      "LOCKSTEP_BACKEND=gloo LOCKSTEP_TIMEOUT=5 LOCKSTEP_TOKEN=hush LOCKSTEP_DEVICES=1,2");
  const dist::Settings settings = dist::read_settings({.timeout = 0});
  EXPECT_EQ(settings.backend, dist::Backend::tcp);
  EXPECT_EQ(settings.devices, std::vector({1, 2}));
  EXPECT_EQ(settings.timeout, 0);
  EXPECT_EQ(settings.wait_limit, 0);
  std::string listing;
  for (const auto& [name, value, source] : settings.entries)
    listing += fmt::format("{}|{}|{}\n", name, value, source);
  EXPECT_TRUE(contains(listing, {"backend|gloo|LOCKSTEP_BACKEND", "|options.timeout",
                                 "algorithm|auto|default", "token|(hidden)|LOCKSTEP_TOKEN"}));
}

TEST(Settings, SlurmHostListsGiveTheirFirstHost) {
  const char* const table[][2] = {{"n[01-03,07]", "n01"},
                                  {"gpu7,gpu9", "gpu7"},
                                  {"a[3,5],b[1-2]", "a3"},
                                  {"r[1-2]n[08-11]-ib", "r1n08-ib"},
                                  {"n[]", ""},
                                  {"", ""}};
  for (const auto& [list, first] : table) EXPECT_EQ(dist::detail::first_slurm_host(list), first);
  EXPECT_EQ(dist::detail::slurm_hosts("r[1-2]n[09-10],gpu"),
            std::vector<std::string>({"r1n09", "r1n10", "r2n09", "r2n10", "gpu"}));
  EXPECT_EQ(dist::detail::slurm_hosts("n[0-99999999999]").size(), 4096U);
}

TEST(RankTable, GroupsAndAlignsRanks) {
  EXPECT_EQ(
      dist::detail::rank_table(
          {{"barrier", "a.cpp:1"}, {"sum", "b.cpp:2"}, {"sum", "b.cpp:2"}, {"barrier", "a.cpp:1"}}),
      "  ranks 0, 3  barrier  a.cpp:1\n  ranks 1-2   sum      b.cpp:2");
}

TEST(ProcessGroup, BadArgumentsAreRefusedAndLeaveItUsable) {
  const auto group = dist::init_process_group({.device = "cpu"});
  const Tensor data = ones({2, 3});
  EXPECT_TRUE(
      throws([&] { group.all_reduce(data.transpose(0, 1)); }, {"all_reduce", "contiguous"}));
  EXPECT_TRUE(throws([&] { group.broadcast(data, 1); }, {"root is rank 1", "0 to 0"}));
  EXPECT_TRUE(throws([&] { group.send(data, -1); }, {"send", "peer is rank -1"}));
  EXPECT_TRUE(throws([&] { group.recv(data, 0); }, {"itself"}));
  EXPECT_TRUE(throws([&] { group.all_gather(ones({5}), data); }, {"6 elements", "f32[5]"}));
  const Tensor row = data.flatten();
  EXPECT_TRUE(
      throws([&] { group.reduce_scatter(row.slice(0, 1, 4), row.slice(0, 0, 3)); }, {"overlaps"}));
  group.all_reduce(data);
  EXPECT_TRUE(same_bits(data, ones({2, 3})));
}

}  // namespace
}  // namespace lockstep::test
