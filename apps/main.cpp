#include "apps/commands.h"

int main(int argc, char** argv) {
  using namespace lockstep::apps;
  lockstep::cli::Command command("lockstep", "Data-parallel training in C++");

  add_run(command);

  return command.main(argc, argv);
}
