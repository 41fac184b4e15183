#include "tests/gpu/machine.h"

#include "lockstep/kernels/gpu.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::test {

std::string Machine::why_unusable() const {
  if (emulated_cards == 0) return gpu::survey().problem;
  return std::filesystem::exists(program("gpu_rank")) ? "" : "this build has no emulator";
}

std::string Machine::program(const std::string& file) const {
  return test::program(emulated_cards == 0 ? file : file + "_emulated");
}

Env Machine::env(Env added) const {
  added.insert({{"LOCKSTEP_DEVICE", "auto"}, {"LOCKSTEP_THREADS", "1"}});
  if (emulated_cards == 0) return added;
  added.insert({{"EMULATOR_GPUS", std::to_string(emulated_cards)},
                {"EMULATOR_ORDER", order},
                {"CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7"}});
  return added;
}

Env Machine::nccl_env(int rank, int ranks) const {
  if (ranks <= (emulated_cards > 0 ? emulated_cards : std::ssize(gpu::survey().cards))) return {};
  return {{"LOCKSTEP_BACKEND", "nccl"},
          {"NCCL_HOSTID", "rank" + std::to_string(rank)},
          {"NCCL_SOCKET_IFNAME", "lo"},
          {"NCCL_NET", "Socket"}};
}

GpuJob::GpuJob(const Machine& machine, int ranks, const std::string& scenario, const Args& words,
               const Env& env, const std::function<Env(int rank)>& own_env) {
  Args command{machine.program("gpu_rank"), scenario, folder_.path()};
  command.insert(command.end(), words.begin(), words.end());
  for (int rank = 0; rank < ranks; ++rank) {
    Env own = own_env ? own_env(rank) : Env{};
    own.insert(env.begin(), env.end());
    own.emplace("LOCKSTEP_BUCKET_MB", "0.001");  // Several buckets, which overlap backward.
    ranks_.push_back(
        std::make_unique<Process>(command, rank_env(rank, ranks, port_, machine.env(own))));
  }
}

std::vector<Outcome> GpuJob::wait() {
  std::vector<Outcome> outcomes;
  for (const auto& rank : ranks_) outcomes.push_back(rank->wait());
  return outcomes;
}

std::vector<Outcome> GpuJob::finish() {
  std::vector<Outcome> outcomes = wait();
  for (const Outcome& outcome : outcomes) EXPECT_EQ(outcome.code, 0) << outcome;
  return outcomes;
}

NamedTensors GpuJob::weights() {
  finish();
  return load_safetensors(folder_ / "weights").tensors;
}

testing::AssertionResult same_weights(const NamedTensors& actual, const NamedTensors& expected,
                                      double tolerance) {
  for (const auto& [name, value] : expected) {
    auto result =
        tolerance == 0 ? same_bits(actual[name], value) : close(actual[name], value, tolerance);
    if (!result) return result << " in " << name;
  }
  return testing::AssertionSuccess();
}

}  // namespace lockstep::test
