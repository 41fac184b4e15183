// dist_rank SCENARIO [ARGUMENTS]: one rank of a test. Exits as Lockstep's own programs do.

#include <cstdio>
#include <map>
#include <thread>

#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/dist/ddp.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/nn/layers.h"
#include "tests/dist/rank/scenarios.h"

namespace lockstep::test {
namespace {

using dist::init_process_group;
using Words = std::vector<std::string>;

void say(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

bool file_exists(const std::string& path) { return std::filesystem::exists(path); }

void await_file(const std::string& path) {
  while (!file_exists(path)) std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

void hello(const Words&) {
  const auto group = init_process_group();
  const uint64_t hash = check_all_reduce(group, 3) + check_all_reduce(group, 100'000);
  const dist::GroupInfo& info = group.info();
  say(fmt::format("rank {} of {}: local rank {} of {}, {}, {} threads, {}, sum {}", group.rank(),
                  group.world_size(), info.ranks[group.rank()].local_rank, info.local_world_size,
                  to_string(info.backend), num_threads(), cpu_variant(), hash));
}

// The example in docs/distributed.md.
void tour(const Words&) {
  const dist::ProcessGroup group = dist::init_process_group();

  const Tensor total = full({3}, group.rank() + 1);
  group.all_reduce(total);  // 1 + 2 + ... + world size, on every rank.

  const Tensor largest = full({3}, group.rank());
  const dist::Work work = group.all_reduce_async(largest, dist::ReduceOp::max);
  total.mul_(2);  // Other work, while that is under way.
  work.wait();

  say(fmt::format("{} and {}", total[0].item<int>(), largest[0].item<int>()));
}

void everything(const Words&) {
  const auto group = init_process_group();
  check_every_collective(group);
  check_messages(group);
  say(fmt::format("all correct over {}", to_string(group.info().backend)));
}

// sizes: each algorithm in a group of its own. For time's sake, worlds of more than three ranks
// take 25 MiB only with the algorithm that they would choose.
void sizes(const Words&) {
  for (const std::string algorithm : {"ring", "halving-doubling", "direct", "bcube", "auto"}) {
    const auto group = init_process_group({.algorithm = algorithm});
    for (int64_t count : {0, 1, 2, 7, 175, 8193, 131'073, 669'706, 6'553'600}) {
      if (count > 1'000'000 && group.world_size() > 3 && algorithm != "auto") continue;
      say(fmt::format("{} {} {}", algorithm, count, check_all_reduce(group, count)));
    }
  }
}

// lengths: the algorithm that the environment names, at lengths that no world size divides.
void lengths(const Words&) {
  const auto group = init_process_group();
  for (int64_t count : {0, 1, 13, 8209, 131'101}) {
    say(fmt::format("{} {} {}", to_string(group.info().settings.algorithm), count,
                    check_all_reduce(group, count)));
  }
}

// loop FILE: reduces until the file exists.
void loop(const Words& words) {
  const auto group = init_process_group();
  const Tensor gradient = zeros({1 << 20});
  const activity::PhaseScope phase(activity::Phase::backward);
  activity::step = 7;
  for (int round = 0; true; ++round) {
    gradient.slice(0, 0, 1).fill_(file_exists(words.at(0)));
    group.all_reduce_async(gradient).wait();
    if (gradient[0].item() > 0) break;
    if (round == 0) say("ready");
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  say("done");
}

// slow RANK FILE: that rank joins a barrier only once the file exists.
void slow(const Words& words) {
  const auto group = init_process_group();
  say("ready");
  if (group.rank() == std::stoi(words.at(0))) {
    const activity::PhaseScope phase(activity::Phase::loading);
    await_file(words.at(1));
  }
  group.barrier();
  say("done");
}

// background FILE: rank 0 starts a collective and then only sleeps, until the others have finished.
void background(const Words& words) {
  const auto group = init_process_group();
  const dist::Work work = group.all_reduce_async(ones({4 << 20}));
  if (group.rank() == 0) await_file(words.at(0));
  work.wait();
  say("done");
}

// differ HOW RANK: that rank makes another call than the rest.
void differ(const Words& words) {
  const auto group = init_process_group();
  const std::string& how = words.at(0);
  const bool odd = group.rank() == std::stoi(words.at(1));
  const Tensor data = ones({10});
  group.barrier();
  if (how == "root") group.broadcast(data, odd ? 1 : 0);
  if (how == "message" && group.rank() == 0) group.send(data, 1);
  if (how == "message" && group.rank() == 1) group.recv(ones({10}, DType::i32), 0);
  if (odd && how == "op") group.barrier();
  if (odd && how == "count") group.all_reduce(ones({11}));
  if (odd && how == "algorithm") group.all_reduce(ones({1'000'000}));
  if (odd && how == "empty") group.all_reduce(ones({0}));
  if (odd && how == "dtype") group.all_reduce(ones({10}, DType::i32));
  if (odd && how == "reduction") group.all_reduce(data, dist::ReduceOp::max);
  if (how != "root") group.all_reduce(data);
  say("passed");
}

// leave HOW RANK: that rank goes its own way after one collective.
void leave(const Words& words) {
  const auto group = init_process_group();
  const std::string& how = words.at(0);
  const int leaver = std::stoi(words.at(1));
  const bool odd = group.rank() == leaver;
  group.all_reduce(ones({10}));
  if (odd && how == "throw") throw std::runtime_error("the disk is on fire");
  if (odd && how == "exit") std::exit(0);
  if (odd && how == "abort") group.abort("the loss is NaN");
  if (odd && (how == "return" || how == "unsent")) return;
  if (how == "unsent") group.recv(ones({3}), leaver);
  if (how != "extra" || odd) group.barrier();
}

// deadlock: two ranks both receive before they send.
void deadlock(const Words&) {
  const auto group = init_process_group();
  group.recv(ones({3}), 1 - group.rank());
}

// unwatched FILE: rank 0 leaves, and rank 1 awaits a message that rank 3 never sends.
void unwatched(const Words& words) {
  const auto group = init_process_group();
  if (group.rank() == 1) group.recv(ones({3}), 3);
  if (group.rank() == 3) await_file(words.at(0));
}

// regroup: the ranks fail together, and then succeed in a new group.
void regroup(const Words& words) {
  try {
    const auto group = init_process_group();
    group.all_reduce(ones({1 + group.rank()}));
  } catch (const Error& error) {
    say(error.what());
  }
  hello(words);
}

struct TwoLayers : nn::Module {
  explicit TwoLayers(int64_t outputs) : net2(add<nn::Linear>("net2", 10, outputs)) {}
  Tensor operator()(const Tensor& x) { return net2(relu(net1(x))); }
  nn::Linear& net1 = add<nn::Linear>("net1", 10, 10);
  nn::Linear& net2;
};

// model RANK: that rank builds a wider model. Rank 0 evaluates alone between steps.
void model(const Words& words) {
  const auto group = init_process_group();
  TwoLayers layers(group.rank() == std::stoi(words.at(0)) ? 6 : 5);
  dist::DistributedDataParallel ddp(layers, group);
  for (int step = 0; step < 2; ++step) {
    layers.zero_grad();
    mse_loss(ddp(ones({4, 10})), zeros({4, 5}).to(group.device())).backward();
    for (int pass = 0; pass < 3 && group.rank() == 0; ++pass) {
      const NoGrad no_grad;
      ddp(ones({2, 10}));
    }
  }
  ddp.check_replicas();
  say("done");
}

const std::map<std::string, void (*)(const Words&)> kScenarios = {{"hello", hello},
                                                                  {"tour", tour},
                                                                  {"everything", everything},
                                                                  {"sizes", sizes},
                                                                  {"loop", loop},
                                                                  {"slow", slow},
                                                                  {"differ", differ},
                                                                  {"leave", leave},
                                                                  {"regroup", regroup},
                                                                  {"model", model},
                                                                  {"background", background},
                                                                  {"deadlock", deadlock},
                                                                  {"unwatched", unwatched},
                                                                  {"lengths", lengths}};

}  // namespace
}  // namespace lockstep::test

int main(int argc, char** argv) try {
  lockstep::test::kScenarios.at(argc > 1 ? argv[1] : "")({argv + 2, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return dynamic_cast<const lockstep::InputError*>(&error) != nullptr ? 2 : 1;
}
