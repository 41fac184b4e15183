#include "apps/commands/commands.h"

int main(int argc, char** argv) {
  using namespace lockstep::apps;
  lockstep::cli::Command command("lockstep", "Data-parallel training in C++");

  add_run(command);
  add_train(command);
  add_predict(command);
  add_explain(command);
  auto& bench = command.subcommand("bench", "Measure speed");
  add_bench_step(bench);
  add_bench_allreduce(bench);
  add_doctor(command);
  add_course(command, argv[0]);

  return command.main(argc, argv);
}
