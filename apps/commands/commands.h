#pragma once

#include "apps/cli/command.h"

// Each adds one subcommand to `parent`.
namespace lockstep::apps {

void add_run(cli::Command& parent);
void add_doctor(cli::Command& parent);
void add_course(cli::Command& parent, const char* invoked_as);
void add_predict(cli::Command& parent);
void add_explain(cli::Command& parent);
void add_train(cli::Command& parent);
void add_bench_step(cli::Command& parent);
void add_bench_allreduce(cli::Command& parent);

}  // namespace lockstep::apps
