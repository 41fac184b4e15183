// How ranks find each other on one machine, and whom they keep out.
#include <unistd.h>

#include <csignal>
#include <list>
#include <thread>

#include "lockstep/dist/wire/acceptor.h"
#include "tests/dist/jobs.h"

namespace lockstep::test {
namespace {

using namespace dist::detail;

Handle connect_to_port(const FreePort& port) {
  Handle socket;
  EXPECT_TRUE(eventually([&] {
    socket = connect_to({"127.0.0.1", port.number()}, [] { return true; });
    return static_cast<bool>(socket);
  }));
  return socket;
}

void send_bytes(const Handle& socket, const std::string& bytes) {
  EXPECT_EQ(send_some(socket, std::as_bytes(std::span(bytes))), bytes.size());
}

std::string packet_bytes(PacketHeader header, const std::string& body = "") {
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + body;
}

bool is_hung_up_on(const Handle& socket) {
  std::byte answer[256];
  return eventually([&] { return !receive_some(socket, answer); });
}

Env file_env(int rank, int world_size, const std::string& path) {
  return kOnCpu + Env{{"RANK", std::to_string(rank)},
                      {"WORLD_SIZE", std::to_string(world_size)},
                      {"LOCKSTEP_INIT_METHOD", "file://" + path}};
}

void expect_pair_meets(const Env& first, const Env& second) {
  Process guest(scenario({"hello"}), second);
  EXPECT_TRUE(succeeded(run(scenario({"hello"}), first), {"rank 0 of 2"}));
  EXPECT_TRUE(succeeded(guest.wait(), {"rank 1 of 2"}));
}

TEST(Rendezvous, LocalJobsNeedNoFixedPort) {
  std::list<Process> jobs;
  const Args launch{program("lockstep"), "run", "--nproc-per-node", "3"};
  for (int i = 0; i < 5; ++i) jobs.emplace_back(launch + scenario({"hello"}), kOnCpu);
  for (Process& job : jobs) EXPECT_TRUE(succeeded(job.wait(), {"rank 0 of 3", "rank 2 of 3"}));
}

TEST(Rendezvous, ABusyPortIsNamed) {
  const FreePort port;
  port.listen();
  EXPECT_TRUE(failed(run(scenario({"hello"}), rank_env(0, 2, port, kOnCpu)),
                     {"port " + port.text() + " is already in use"}));
}

TEST(Rendezvous, IntrudersAreRefusedAndTheJobIsUnharmed) {
  const TempDir folder;
  const FreePort port;
  const Env job = kOnCpu + Env{{"LOCKSTEP_TOKEN", "ours"}};
  const auto expect_refusals = [&] {
    const auto intrude = [&](int rank, int size, const Env& env) {
      return run(scenario({"hello"}), rank_env(rank, size, port, job + env));
    };
    EXPECT_TRUE(
        failed(intrude(2, 3, {{"LOCKSTEP_TOKEN", "theirs"}}), {"refused", "token differs"}, 2));
    EXPECT_TRUE(failed(intrude(2, 4, {}), {"world size is 4, but the job's is 3"}, 2));
    EXPECT_TRUE(failed(intrude(1, 3, {}), {"already has a rank 1"}, 2));

    Channel newer(connect_to_port(port));
    send_bytes(newer.socket(), packet_bytes({.version = 99, .type = Join::kType, .size = 2}, "hi"));
    const auto answer = newer.await([] { return true; });
    ASSERT_TRUE(answer && answer->as<Refusal>());
    EXPECT_TRUE(contains(answer->as<Refusal>()->reason, {"protocol version 99"}));
  };
  std::list<Process> ranks;
  const auto start = [&](int rank) -> Process& {
    return ranks.emplace_back(scenario({"loop", folder / "stop"}), rank_env(rank, 3, port, job));
  };

  // While the job is forming, the test itself holds the place of rank 1.
  start(0);
  {
    Channel seat(connect_to_port(port));
    seat.send(Join{.rank = 1, .world_size = 3, .token = "ours"});
    ASSERT_TRUE(seat.await([] { return true; }).value().as<Accept>());
    expect_refusals();
  }
  start(1);
  ASSERT_TRUE(start(2).wait_for_output("ready"));
  expect_refusals();
  write_file(folder / "stop", "");
  for (Process& rank : ranks) EXPECT_TRUE(succeeded(rank.wait(), {"done"}));
}

TEST(Rendezvous, GarbageAndSilenceHoldNobodyUp) {
  const TempDir folder;
  const FreePort port;
  const Args loop = scenario({"loop", folder / "stop"});
  std::vector<Handle> silent;
  const auto pester = [&] {
    for (int i = 0; i < 150; ++i) silent.push_back(connect_to_port(port));
    send_bytes(silent.back(), "LS");
    for (const std::string& garbage :
         {std::string("GET /health HTTP/1.1\r\n\r\n"), std::string("\n"),
          packet_bytes({.type = Join::kType, .size = UINT32_MAX}),
          packet_bytes({.type = Join::kType, .size = 3}, "abc"),
          packet_bytes({.type = Dial::kType, .size = 16}, encode(Dial{.rank = 1})),
          packet_bytes({.type = Failure::kType, .size = 9}, encode(Failure{}))}) {
      const Handle socket = connect_to_port(port);
      send_bytes(socket, garbage);
      EXPECT_TRUE(is_hung_up_on(socket));
    }
  };
  Process first(loop, rank_env(0, 2, port, kOnCpu));
  pester();
  Process second(loop, rank_env(1, 2, port, kOnCpu));
  ASSERT_TRUE(second.wait_for_output("ready"));
  pester();
  EXPECT_TRUE(is_hung_up_on(silent.front()));
  write_file(folder / "stop", "");
  EXPECT_TRUE(succeeded(first.wait(), {"done"}));
  EXPECT_TRUE(succeeded(second.wait(), {"done"}));
}

TEST(Rendezvous, H8_IdleCallersLeaveARankItsFileDescriptors) {
  const TempDir folder;
  const FreePort port;
  const Args train{"sh",
                   "-c",
                   "ulimit -n 256; exec \"$@\"",
                   "sh",
                   program("lockstep"),
                   "train",
                   "toy",
                   "--data=synthetic",
                   "--steps=1000000000",
                   "--checkpoint-every=20",
                   "--out",
                   folder.path()};
  Process first(train, rank_env(0, 2, port));
  std::vector<Handle> idle;
  const auto crowd = [&] {
    for (int i = 0; i < 300; ++i) idle.push_back(connect_to_port(port));
    EXPECT_TRUE(is_hung_up_on(idle[idle.size() - 100]));
  };
  crowd();
  Process second(train, rank_env(1, 2, port));
  ASSERT_TRUE(first.wait_for_output("Training")) << first.err();
  crowd();
  first.signal(SIGTERM);
  EXPECT_TRUE(failed(first.wait(), {"and saved"}, 128 + SIGTERM));
  EXPECT_EQ(second.wait().code, 128 + SIGTERM);
}

TEST(Rendezvous, H9_SpacesAndQuotesAroundAnAddressDoNoHarm) {
  if (!std::filesystem::exists("/proc/self/net/tcp")) GTEST_SKIP() << "this system has no /proc";
  const TempDir folder;
  const FreePort port;
  for (const Env& stray :
       {Env{{"MASTER_ADDR", " 127.0.0.1 "}, {"MASTER_PORT", port.text() + "\r"}},
        Env{{"MASTER_ADDR", "'Localhost'"}, {"MASTER_PORT", '"' + port.text() + '"'}},
        Env{{"LOCKSTEP_INIT_METHOD", "\"tcp://127.0.0.1: " + port.text() + "\" "}}}) {
    const auto env = [&](int rank) { return rank_env(rank, 2, port, kOnCpu) + stray; };
    Process first(scenario({"loop", folder / "stop"}), env(0));
    Process second(scenario({"loop", folder / "stop"}), env(1));
    ASSERT_TRUE(first.wait_for_output("ready")) << first.err();
    for (const std::string& address : listening_addresses(first.pid()))
      EXPECT_EQ(address, "127.0.0.1");
  }
}

TEST(Rendezvous, H9_EveryRankRefusesANameThatDoesNotResolve) {
  // On a machine with no network, so that no name server is asked.
  if (const std::string problem = Machine::problem(); !problem.empty()) GTEST_SKIP() << problem;
  const Machine machine("alone");
  std::list<Process> ranks;
  for (const char* host : {"no-such-host.invalid", "127.0.0.1:29500"}) {
    for (const char* rank : {"0", "1"}) {
      ranks.emplace_back(machine.within(scenario({"hello"})), Env{{"RANK", rank},
                                                                  {"WORLD_SIZE", "2"},
                                                                  {"MASTER_ADDR", host},
                                                                  {"MASTER_PORT", "29500"}});
    }
  }
  for (Process& rank : ranks) {
    const Outcome outcome = rank.wait();
    EXPECT_TRUE(failed(outcome, {"no name that this machine knows", "MASTER_ADDR"}, 2));
    EXPECT_FALSE(contains(outcome.err, {"listens"}));
  }
}

TEST(Rendezvous, H10_MpichRanksMeetThroughScriptsThatFork) {
  if (!std::filesystem::exists("/proc/self/environ")) GTEST_SKIP() << "this system has no /proc";
  const TempDir folder;
  const Args wrapped =
      Args{"sh", "-c", R"(sh -c '"$@"; exit $?' sh "$@"; exit $?)", "sh"} + scenario({"hello"});
  const auto env = [&](const char* rank) {
    return Env{{"PMI_RANK", rank},
               {"PMI_SIZE", "2"},
               {"MPI_LOCALRANKID", rank},
               {"MPI_LOCALNRANKS", "2"},
               {"TMPDIR", folder.path()}};
  };
  Process guest(wrapped, env("1"));
  EXPECT_TRUE(all_succeeded({run(wrapped, env("0")), guest.wait()}, {"of 2"}));
}

TEST(Rendezvous, H10_UnderSrunPtyATaskIsARankAndWhatIsTypedInItsShellIsNot) {
  const TempDir folder;
  const Env step{{"SLURM_STEP_NUM_TASKS", "2"},
                 {"SLURM_STEP_NUM_NODES", "1"},
                 {"SLURM_PROCID", "0"},
                 {"SLURM_PTY_PORT", "4000"},
                 {"TMPDIR", folder.path()}};
  // As an interactive shell does, the test gives its command a process group of its own.
  EXPECT_TRUE(
      succeeded(run(scenario({"hello"}), step + Env{{"SLURM_TASK_PID", std::to_string(getpid())}}),
                {"rank 0 of 1"}));
  for (const std::string start : {"exec \"$@\"", "\"$@\"; exit $?"}) {
    const Args task =
        Args{"sh", "-c", "export SLURM_TASK_PID=$$; " + start, "sh"} + scenario({"hello"});
    Process guest(task, step + Env{{"SLURM_PROCID", "1"}});
    EXPECT_TRUE(all_succeeded({run(task, step), guest.wait()}, {"of 2:"}));
  }
}

TEST(Rendezvous, MissingRanksAreListed) {
  // On a busy machine rank 2 may itself come too late, and then gets longer.
  for (int seconds = 1; true; seconds *= 4) {
    const FreePort port;
    Process guest(scenario({"hello"}), rank_env(2, 6, port, kOnCpu));
    const Env hasty = kOnCpu + Env{{"LOCKSTEP_RENDEZVOUS_TIMEOUT", std::to_string(seconds)}};
    const Outcome host = run(scenario({"hello"}), rank_env(0, 6, port, hasty));
    if (seconds < 16 && failed(host, {"ranks 1-5 did not arrive"})) continue;
    EXPECT_TRUE(failed(host, {"ranks 1, 3-5 did not arrive"}));
    EXPECT_TRUE(failed(guest.wait(), {"ranks 1, 3-5 did not arrive"}));
    return;
  }
}

TEST(Rendezvous, AMissingRankZeroIsNamed) {
  const FreePort port;
  const Env hasty = kOnCpu + Env{{"LOCKSTEP_RENDEZVOUS_TIMEOUT", "0.2"}};
  EXPECT_TRUE(failed(run(scenario({"hello"}), rank_env(1, 2, port, hasty)),
                     {"rank 1 did not find rank 0", port.text()}));
}

TEST(Rendezvous, RankZeroMayStartLast) {
  const FreePort port;
  const Env url =
      kOnCpu + Env{{"LOCKSTEP_INIT_METHOD", "tcp://localhost:" + port.text()}, {"WORLD_SIZE", "2"}};
  Process guest(scenario({"hello"}), url + Env{{"RANK", "1"}});
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  EXPECT_TRUE(succeeded(run(scenario({"hello"}), url + Env{{"RANK", "0"}})));
  EXPECT_TRUE(succeeded(guest.wait(), {"rank 1 of 2: local rank 1 of 2, shm"}));
}

TEST(Rendezvous, AFileLeftByACrashDoesNoHarm) {
  const TempDir folder;
  const std::string path = folder / "meet";
  {
    Process crashing(scenario({"hello"}), file_env(0, 5, path));
    ASSERT_TRUE(eventually([&] { return std::filesystem::exists(path); }));
    using std::filesystem::perms;
    EXPECT_EQ(std::filesystem::status(path).permissions(), perms::owner_read | perms::owner_write);
  }
  expect_pair_meets(file_env(0, 2, path), file_env(1, 2, path));
  EXPECT_TRUE(is_empty(folder.path()));

  // A frozen run still holds its port, and never answers.
  Process frozen(scenario({"hello"}), file_env(0, 5, path));
  ASSERT_TRUE(eventually([&] { return std::filesystem::exists(path); }));
  frozen.signal(SIGSTOP);
  expect_pair_meets(file_env(0, 2, path), file_env(1, 2, path));
}

TEST(Rendezvous, SomeoneElsesFileIsLeftAlone) {
  const TempDir folder;
  const std::string path = folder / "thesis.txt";
  write_file(path, "years of work");
  expect_pair_meets(file_env(0, 2, path), file_env(1, 2, path));
  EXPECT_EQ(read_file(path), "years of work");
  EXPECT_TRUE(
      failed(run(scenario({"hello"}), file_env(0, 2, folder / "no/such")), {"cannot write"}, 2));
  EXPECT_TRUE(
      failed(run(scenario({"hello"}), file_env(1, 2, folder.path())), {"not a plain file"}, 2));
}

TEST(Rendezvous, AJobOnOneMachineListensOnLoopbackOnly) {
  if (!std::filesystem::exists("/proc/self/net/tcp")) GTEST_SKIP() << "this system has no /proc";
  const TempDir folder;
  const FreePort port;
  const Args loop = scenario({"loop", folder / "stop"});
  const Env by_name =
      kOnCpu + Env{{"MASTER_ADDR", "this-machine.invalid"}, {"LOCAL_WORLD_SIZE", "2"}};
  for (const bool by_file : {true, false}) {
    const auto env = [&](int rank) {
      return by_file ? file_env(rank, 2, folder / "meet") : rank_env(rank, 2, port, by_name);
    };
    Process ranks[] = {Process(loop, env(0)), Process(loop, env(1))};
    for (Process& rank : ranks) {
      ASSERT_TRUE(rank.wait_for_output("ready")) << rank.err();
      const auto addresses = listening_addresses(rank.pid());
      EXPECT_FALSE(addresses.empty());
      for (const std::string& address : addresses) EXPECT_EQ(address, "127.0.0.1");
    }
  }
}

TEST(Rendezvous, RanksMustShareTheirSettings) {
  const FreePort port;
  Process guest(scenario({"hello"}),
                rank_env(1, 2, port, kOnCpu + Env{{"LOCKSTEP_ALGORITHM", "ring"}}));
  for (const Outcome& outcome :
       {run(scenario({"hello"}), rank_env(0, 2, port, kOnCpu)), guest.wait()}) {
    EXPECT_TRUE(failed(
        outcome, {"rank 0  back end auto, algorithm auto", "rank 1  back end auto, algorithm ring"},
        2));
  }
}

TEST(Rendezvous, RanksAgreeOnTheNarrowestCpuCode) {
  const FreePort port;
  Process guest(scenario({"hello"}),
                rank_env(1, 2, port, kOnCpu + Env{{"LOCKSTEP_ISA", "baseline"}}));
  const std::string threads = std::to_string(std::max(1, usable_cores() / 2)) + " threads";
  EXPECT_TRUE(
      succeeded(run(scenario({"hello"}), rank_env(0, 2, port, kOnCpu)), {"baseline", threads}));
  EXPECT_TRUE(succeeded(guest.wait(), {"baseline"}));
}

TEST(Rendezvous, SrunOnOneNodeNeedsNoAddress) {
  const TempDir folder;
  const Env step = kOnCpu + Env{{"SLURM_STEP_NUM_TASKS", "2"},
                                {"SLURM_STEP_NUM_NODES", "1"},
                                {"SLURM_JOB_ID", "77"},
                                {"SLURM_STEP_ID", "0"},
                                {"TMPDIR", folder.path()}};
  expect_pair_meets(step + Env{{"SLURM_PROCID", "0"}}, step + Env{{"SLURM_PROCID", "1"}});
}

// The part of torchrun's store that ranks use, holding one key.
class MockTorchStore {
 public:
  explicit MockTorchStore(const FreePort& port)
      : listener_(listen_on(bound_socket({"127.0.0.1", port.number()}))) {}

  void serve_until(const std::function<bool()>& finished) {
    EXPECT_TRUE(eventually([&] {
      if (Handle socket = accept_from(listener_)) clients_.emplace_back(std::move(socket), "");
      for (auto& [socket, request] : clients_) {
        for (std::byte next[1]; receive_some(socket, next) == 1u;) {
          request += static_cast<char>(next[0]);
          if (answer(socket, request)) request.clear();
        }
      }
      return finished();
    }));
  }
  bool has_key() const { return !value_.empty(); }

 private:
  bool answer(const Handle& socket, const std::string& request) {
    const std::string key = encode(uint64_t{19}) + "lockstep/rendezvous";
    if (request == '\5' + encode(uint64_t{1}) + key)
      return send_bytes(socket, {char(!has_key())}), true;
    if (request == '\3' + key) return send_bytes(socket, value_), true;
    if (!request.starts_with('\1' + key)) return request == '\0' + encode(uint32_t{0x3C85F7CE});
    const std::string value = request.substr(1 + key.size());
    if (decode<uint64_t>(value.substr(0, 8)) != value.size() - 8) return false;
    value_ = value;
    return true;
  }

  Handle listener_;
  std::vector<std::pair<Handle, std::string>> clients_;
  std::string value_;  // With its length.
};

TEST(Rendezvous, AKeyLeftInTorchrunsStoreDoesNoHarm) {
  const FreePort port;
  MockTorchStore store(port);
  const Env agent =
      kOnCpu + Env{{"TORCHELASTIC_USE_AGENT_STORE", "True"}, {"LOCAL_WORLD_SIZE", "2"}};
  {
    Process before_restart(scenario({"hello"}), rank_env(0, 2, port, agent));
    store.serve_until([&] { return store.has_key(); });
  }
  Process guest(scenario({"hello"}), rank_env(1, 2, port, agent));
  store.serve_until([rounds = 0]() mutable { return ++rounds > 20; });
  Process host(scenario({"hello"}), rank_env(0, 2, port, agent));
  store.serve_until([&] { return !guest.running() && !host.running(); });
  EXPECT_TRUE(all_succeeded({host.wait(), guest.wait()}, {"of 2"}));
}

}  // namespace
}  // namespace lockstep::test
