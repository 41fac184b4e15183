#pragma once

#include "apps/cli/command.h"

// Each adds one subcommand to `parent`.
namespace lockstep::apps {

void add_run(cli::Command& parent);

}  // namespace lockstep::apps
