// Jobs on two machines made of namespaces, and under other people's launchers.
#include <csignal>
#include <list>

#include "tests/dist/jobs.h"

namespace lockstep::test {
namespace {

class TwoMachines : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string problem = Machine::problem(); !problem.empty()) GTEST_SKIP() << problem;
    alpha_.emplace("alpha");
    beta_.emplace("beta", &*alpha_);
    // Both get the same decoy, ahead of the wire in the list of addresses, as Docker's bridge is.
    const std::string decoy =
        "ip link add decoy index 500 type veth peer name other index 501; ip link set other up; "
        "ip link set decoy up; ip address add 172.17.0.1/16 dev decoy; ";
    ASSERT_TRUE(alpha_->shell(decoy + "ip address add 10.9.0.1/24 dev wire"));
    ASSERT_TRUE(beta_->shell(decoy + "ip address add 10.9.0.2/24 dev wire"));
  }

  // Debian maps a machine's own name to 127.0.1.1.
  void name_alpha_as_debian_does() {
    write_file(folder_ / "hosts-alpha", "127.0.0.1 localhost\n127.0.1.1 alpha node01\n");
    write_file(folder_ / "hosts-beta", "127.0.0.1 localhost\n10.9.0.1 alpha node01\n");
    const std::string mount =
        "mount --bind " + (folder_ / "hosts-").string() + "$(hostname) /etc/hosts";
    ASSERT_TRUE(alpha_->shell(mount));
    ASSERT_TRUE(beta_->shell(mount));
  }

  // Ranks 0 and 1 on alpha, 2 and 3 on beta.
  void start(const Args& command, const Env& env, const std::string& rank_variable = "RANK") {
    ranks_.clear();
    for (int rank = 0; rank < 4; ++rank) {
      ranks_.push_back(
          std::make_unique<Process>((rank < 2 ? alpha_ : beta_)->within(command),
                                    kOnCpu + env + Env{{rank_variable, std::to_string(rank)}}));
    }
  }

  std::vector<Outcome> wait() {
    std::vector<Outcome> outcomes;
    for (auto& rank : ranks_) outcomes.push_back(rank->wait());
    return outcomes;
  }

  static Env master_at(const std::string& host) {
    return {{"WORLD_SIZE", "4"},
            {"MASTER_ADDR", host},
            {"MASTER_PORT", "29500"},
            {"LOCKSTEP_TOKEN", "secret"}};
  }

  TempDir folder_;
  std::optional<Machine> alpha_, beta_;
  std::vector<std::unique_ptr<Process>> ranks_;
};

TEST_F(TwoMachines, TrainTogether) {
  start({program("toy_ddp"), "--steps", "20"}, master_at("10.9.0.1"));
  const auto outcomes = wait();
  EXPECT_TRUE(all_succeeded(outcomes, {"of 4"}));
  EXPECT_TRUE(contains(outcomes[0].out, {"identical", "shared memory within a machine and TCP"}));
}

TEST_F(TwoMachines, MixSharedMemoryWithTcpWhateverTheHostNameMeans) {
  name_alpha_as_debian_does();
  start(scenario({"everything"}), master_at("alpha"));
  const auto outcomes = wait();
  EXPECT_TRUE(all_succeeded(outcomes, {"all correct over shm"}));
  for (const Outcome& outcome : outcomes) EXPECT_EQ(outcome.err, "");
}

TEST_F(TwoMachines, MeetOverIpv6Alone) {
  const std::string only_six =
      "ip -4 address flush dev lo; ip -4 address flush dev wire; ip address add ";
  if (!alpha_->shell(only_six + "fd00:9::1/64 dev wire nodad"))
    GTEST_SKIP() << "there is no IPv6 here";
  ASSERT_TRUE(beta_->shell(only_six + "fd00:9::2/64 dev wire nodad"));
  start(scenario({"hello"}),
        {{"WORLD_SIZE", "4"}, {"LOCKSTEP_INIT_METHOD", "tcp://[fd00:9::1]:29500"}});
  const auto outcomes = wait();
  EXPECT_TRUE(all_succeeded(outcomes, {"of 2, shm"}));
  EXPECT_TRUE(contains(outcomes[0].err, {"without a token", "LOCKSTEP_TOKEN"}));
}

TEST_F(TwoMachines, MeetThroughAFile) {
  start(scenario({"hello"}),
        {{"WORLD_SIZE", "4"}, {"LOCKSTEP_INIT_METHOD", "file://" + (folder_ / "meet").string()}});
  EXPECT_TRUE(all_succeeded(wait(), {"of 2, shm"}));
  EXPECT_TRUE(is_empty(folder_.path()));
}

TEST_F(TwoMachines, MeetFromSlurmsVariablesAlone) {
  name_alpha_as_debian_does();
  start(scenario({"hello"}),
        {{"SLURM_STEP_NUM_TASKS", "4"},
         {"SLURM_STEP_NUM_NODES", "2"},
         {"SLURM_STEP_NODELIST", "node[01-02]"},
         {"SLURM_JOB_ID", "4242"},
         {"SLURM_STEP_ID", "1"}},
        "SLURM_PROCID");
  EXPECT_TRUE(all_succeeded(wait(), {"of 4", "of 2, shm"}));
}

TEST_F(TwoMachines, H10_MeetWhenSlurmPutsRankZeroOnALaterHost) {
  write_file(folder_ / "hosts", "127.0.0.1 localhost\n10.9.0.2 node01\n10.9.0.1 node07\n");
  for (auto* machine : {&alpha_, &beta_})
    ASSERT_TRUE((*machine)->shell("mount --bind " + (folder_ / "hosts").string() + " /etc/hosts"));
  start(scenario({"hello"}),
        {{"SLURM_STEP_NUM_TASKS", "4"},
         {"SLURM_STEP_NUM_NODES", "2"},
         {"SLURM_STEP_NODELIST", "node[01,07]"},
         {"SLURM_JOB_ID", "4242"}},
        "SLURM_PROCID");
  EXPECT_TRUE(all_succeeded(wait(), {"of 4", "of 2, shm"}));
}

TEST_F(TwoMachines, ReportACutLinkOnBothSides) {
  start(scenario({"loop", folder_ / "stop"}),
        master_at("10.9.0.1") + Env{{"LOCKSTEP_TIMEOUT", "2"}});
  for (auto& rank : ranks_) ASSERT_TRUE(rank->wait_for_output("ready")) << rank->err();
  ASSERT_TRUE(beta_->shell("ip link set wire down"));
  const auto outcomes = wait();
  for (int rank : {0, 1}) {
    EXPECT_TRUE(failed(outcomes[rank], {"ranks 2-3 gave no sign of life for 2 s", "<- silent"}));
    EXPECT_TRUE(failed(outcomes[2 + rank], {"on alpha) gave no sign of life for 2 s", "cut off"}));
  }
}

TEST_F(TwoMachines, DoWithoutRoomInDevShm) {
  const Args job = Args{program("lockstep"), "run", "--nproc-per-node", "3"} + scenario({"hello"});
  const Outcome roomy = run(alpha_->within(job), kOnCpu);
  ASSERT_TRUE(succeeded(roomy, {"sum"}));
  const size_t start = roomy.out.find("sum");
  const std::string sum = roomy.out.substr(start, roomy.out.find('\n', start) - start);
  for (const std::string options : {"size=4k", "size=600k", "ro"}) {
    ASSERT_TRUE(alpha_->shell("mount -t tmpfs -o " + options + " tmpfs /dev/shm"));
    EXPECT_TRUE(succeeded(run(alpha_->within(job), kOnCpu), {"rank 2 of 3", sum})) << options;
    EXPECT_TRUE(alpha_->shell("test -z \"$(ls /dev/shm)\""));
  }
}

// These launchers listen on every interface, so they get a machine of their own where possible.
class OtherLaunchers : public testing::Test {
 protected:
  void SetUp() override {
    if (Machine::problem().empty()) machine_.emplace("localhost");
  }

  Outcome launch(const Args& command, const Env& env = {}) {
    return run(machine_ ? machine_->within(command) : command, kOnCpu + env, 280);
  }

  Outcome mpirun(int ranks, const Args& command, const Env& env = {}) {
    const Env open_mpi{{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                       {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                       {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
                       {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
                       {"OMPI_MCA_oob_tcp_if_include", "127.0.0.0/8"},
                       {"OMPI_MCA_pml", "ob1"},
                       {"OMPI_MCA_btl", "^tcp,openib,ofi,uct"},
                       {"TMPDIR", folder_.path()},
                       {"ASAN_OPTIONS", "detect_leaks=0"}};  // MPI leaks.
    return launch(Args{"mpirun", "-n", std::to_string(ranks)} + command, open_mpi + env);
  }

  TempDir folder_;
  std::optional<Machine> machine_;
};

TEST_F(OtherLaunchers, ToyDdpRunsUnderMpirun) {
  if (!find_tool("mpirun")) GTEST_SKIP() << "mpirun is not on the PATH";
  EXPECT_TRUE(
      succeeded(mpirun(2, {program("toy_ddp")}), {"rank 0 of 2", "rank 1 of 2", "identical"}));
}

TEST_F(OtherLaunchers, ToyDdpRunsUnderTorchrun) {
  if (!find_tool("torchrun")) GTEST_SKIP() << "torchrun is not on the PATH";
  const FreePort port;
  const Args fixed{"--master-addr", "127.0.0.1", "--master-port", port.text()};
  for (const Args& meeting : {fixed, Args{"--standalone"}}) {
    const Args torchrun = Args{"torchrun", "--nproc-per-node", "2", "--no-python"} + meeting;
    EXPECT_TRUE(succeeded(launch(torchrun + Args{program("toy_ddp")}),
                          {"rank 0 of 2", "rank 1 of 2", "identical"}));
  }
}

class MpiBackEnd : public OtherLaunchers {
 protected:
  void SetUp() override {
    if (!LOCKSTEP_HAS_MPI || !find_tool("mpirun")) GTEST_SKIP() << "MPI is not installed";
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "ThreadSanitizer cannot see MPI's own synchronization";
#endif
    OtherLaunchers::SetUp();
  }
  const Env over_mpi_{{"LOCKSTEP_BACKEND", "mpi"}};
};

TEST_F(MpiBackEnd, GetsEveryCollectiveRight) {
  EXPECT_TRUE(succeeded(mpirun(3, scenario({"everything"}), over_mpi_), {"all correct over mpi"}));
}

TEST_F(MpiBackEnd, ChecksSignatures) {
  EXPECT_TRUE(
      failed(mpirun(2, scenario({"differ", "dtype", "1"}), over_mpi_),
             {"ranks disagree on collective 2", "all_reduce f32[10]", "all_reduce i32[10]"}));
}

TEST_F(MpiBackEnd, CarriesRendezvousWhenRanksAreOnSeveralMachines) {
  if (!machine_) GTEST_SKIP() << Machine::problem();
  const Args apart{"env", "-u", "OMPI_COMM_WORLD_LOCAL_SIZE", "-u", "MPI_LOCALNRANKS"};
  EXPECT_TRUE(succeeded(mpirun(2, apart + scenario({"hello"})), {"rank 0 of 2", "rank 1 of 2"}));
}

TEST_F(MpiBackEnd, NeedsItsOwnLauncher) {
  for (const Outcome& outcome : Ranks(2, scenario({"hello"}), kOnCpu + over_mpi_).wait()) {
    EXPECT_TRUE(failed(outcome, {"mpirun -n 2"}, 2));
  }
}

}  // namespace
}  // namespace lockstep::test
