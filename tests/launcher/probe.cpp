// launch_probe RANKS SCENE: a user's program whose ranks succeed or fail as the scene says.

#include <lockstep/lockstep.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

namespace {

using namespace lockstep;

// Outlives the group, so that the rank which fails is the last to exit.
struct SlowToUnwind {
  ~SlowToUnwind() {
    if (slow) std::this_thread::sleep_for(std::chrono::milliseconds(300));
  }
  bool slow = false;
};

// Makes rank 2 stop short of the end, once its group is gone.
struct Straggler {
  ~Straggler() {
    if (scene == "freeze-late") std::raise(SIGSTOP);
    if (scene == "hang-in-exit") std::this_thread::sleep_for(std::chrono::hours(1));
  }
  std::string scene;
};
Straggler in_exit;

int play(const std::string& scene) {
  if (scene == "bad-input") throw InputError("data.csv does not exist");
  SlowToUnwind unwinding;
  Straggler before_exit;
  const dist::ProcessGroup group = dist::init_process_group();
  const Tensor sum = full({1}, group.rank() + 1);
  group.all_reduce(sum);
  std::printf("rank %d of %d: sum %g\n", group.rank(), group.world_size(), sum.item());
  std::fflush(stdout);
  group.barrier();

  if (group.rank() == 2) {
    std::fputs("about to go wrong\n", stderr);
    unwinding.slow = scene == "throw" || scene == "give-up";
    (scene == "hang-in-exit" ? in_exit : before_exit).scene = scene;
    if (scene == "throw") throw Error("the disk is on fire");
    if (scene == "bad-label") throw InputError("label 11 is out of range");
    if (scene == "abort") std::abort();
    if (scene == "kill") std::raise(SIGKILL);
    if (scene == "freeze") std::signal(SIGTERM, SIG_IGN);  // Survives it, as a Trainer does.
    if (scene == "freeze") std::raise(SIGSTOP);
    if (scene == "leave") return 0;
    if (scene == "give-up") return 3;
    if (scene == "differ") group.barrier();
  }
  do group.all_reduce(sum, dist::ReduceOp::max);
  while (scene == "spin");
  return 0;
}

}  // namespace

int main(int, char** argv) {
  try {
    if (auto code = dist::launch(std::stoi(argv[1]), argv)) return *code;
    return play(argv[2]);
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
