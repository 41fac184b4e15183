// The flags that all programs share. Each sets the variable that the library reads, so a flag and
// its variable cannot come to mean different things, and ranks inherit both alike.

#include <cstdlib>

#include "apps/cli/command.h"
#include "lockstep/dist/launch.h"
#include "lockstep/kernels/os.h"

namespace lockstep::cli {
namespace {

Flag& variable_flag(Command& command, const char* name, const char* variable,
                    const std::string& help) {
  return command.custom(name, help + " [" + variable + "]",
                        [variable](const std::string& text) { os::set_variable(variable, text); });
}

}  // namespace

void Command::device_flags() {
  variable_flag(*this, "--device", "LOCKSTEP_DEVICE", "auto takes a GPU if one works")
      .one_of({"auto", "cpu", "cuda"});
  variable_flag(*this, "--devices", "LOCKSTEP_DEVICES", "The GPU of each local rank")
      .value_name("1,2");
  variable_flag(*this, "--threads", "LOCKSTEP_THREADS",
                "Compute threads per rank; default: its share of the cores")
      .value_name("N")
      .at_least(1);
}

void Command::elastic_flags() {
  custom("--elastic", "Carry on when ranks are lost, and let others join [LOCKSTEP_ELASTIC]",
         [](const std::string&) { os::set_variable("LOCKSTEP_ELASTIC", "1"); })
      .value_name("");
  variable_flag(*this, "--min-ranks", "LOCKSTEP_MIN_RANKS",
                "With fewer ranks, an elastic job saves and stops; default 1")
      .value_name("N")
      .at_least(1);
  variable_flag(*this, "--join", "LOCKSTEP_JOIN",
                "Enter the elastic job there, with its LOCKSTEP_TOKEN")
      .value_name("tcp://HOST:PORT");
}

void Command::runs_on_ranks(int default_nproc) {
  default_nproc_ = default_nproc;
  Flag& nproc = flag("--nproc", nproc_, "Ranks to start on this machine");
  nproc.at_least(1).at_most(dist::kMaxLocalRanks).default_text = std::to_string(default_nproc);
  device_flags();
  variable_flag(*this, "--backend", "LOCKSTEP_BACKEND", "What carries the collectives")
      .one_of({"auto", "tcp", "gloo", "shm", "nccl", "mpi"});
  variable_flag(*this, "--timeout", "LOCKSTEP_TIMEOUT",
                "How long a rank may give no sign of life; default 30, 0 for ever")
      .value_name("SECONDS")
      .at_least(0);
  variable_flag(*this, "--init-method", "LOCKSTEP_INIT_METHOD",
                "env://, tcp://HOST:PORT or file://PATH")
      .value_name("URL");
  variable_flag(*this, "--algorithm", "LOCKSTEP_ALGORITHM", "How gradients are reduced")
      .one_of({"auto", "ring", "halving-doubling", "direct", "bcube"});
  variable_flag(*this, "--bucket-mb", "LOCKSTEP_BUCKET_MB", "MiB of gradients per all-reduce")
      .value_name("N")
      .above(0);
  variable_flag(*this, "--trace", "LOCKSTEP_TRACE", "Write DIR/trace.json").value_name("DIR");
}

}  // namespace lockstep::cli
