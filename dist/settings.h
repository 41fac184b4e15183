#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/kernels/device.h"

namespace lockstep::dist {

// What a program may fix in code. Whatever is left empty comes from its variable, named here, or
// else from the launcher or the default.
struct Options {
  std::string backend;      // LOCKSTEP_BACKEND: auto, tcp (or gloo), shm, nccl or mpi.
  std::string init_method;  // LOCKSTEP_INIT_METHOD: env://, tcp://HOST:PORT or file://PATH.
  std::optional<int> rank, world_size;
  std::string device;          // LOCKSTEP_DEVICE: auto, cpu or cuda.
  std::vector<int> devices;    // LOCKSTEP_DEVICES: the GPU of each local rank.
  std::string algorithm;       // LOCKSTEP_ALGORITHM: auto, ring, halving-doubling, direct, bcube.
  std::optional<int> threads;  // LOCKSTEP_THREADS: compute threads in this rank.
  std::optional<double> timeout;  // LOCKSTEP_TIMEOUT: seconds without a sign of life; 0: no limit.
  std::string token;              // LOCKSTEP_TOKEN: the secret that ranks must show to join.
};

enum class Backend : uint8_t { automatic, tcp, shm, nccl, mpi };
enum class Algorithm : uint8_t { automatic, ring, halving_doubling, direct, bcube };
// Who moves an asynchronous collective along: a thread of its own, or calls to progress().
enum class Progress : uint8_t { automatic, thread, caller };

const char* to_string(Backend backend);
const char* to_string(Algorithm algorithm);
const char* to_string(Progress progress);

// Options, variables and defaults, merged and checked.
struct Settings {
  // "lockstep", "torchrun", "mpirun", "mpiexec" or "srun"; "environment" if RANK and WORLD_SIZE
  // were set by hand; "program" if the options say. Empty for a program that was started alone.
  std::string launcher;
  int rank = 0, world_size = 1;
  std::optional<int> local_rank, local_world_size;  // If the launcher says.

  Backend backend = Backend::automatic;
  Algorithm algorithm = Algorithm::automatic;
  Progress progress = Progress::automatic;
  std::optional<Device> device;  // Empty: auto.
  std::vector<int> devices;
  std::optional<int> threads;
  std::string init_method = "env://";
  std::string token;
  double timeout = 30;              // Seconds, here and below; 0: no limit.
  double rendezvous_timeout = 300;  // For all ranks to arrive.
  double wait_limit = 1800;         // For a rank that is alive but does not join a collective.
  std::optional<double> bucket_mb;  // Empty: DistributedDataParallel chooses.
  std::string trace_dir;            // Empty: no trace.

  // Each of the above as text, with where it came from. The token's value is hidden.
  struct Entry {
    std::string name, value, source;
  };
  std::vector<Entry> entries;

  bool elastic = false;  // A Trainer carries on when ranks are lost, and lets others join.
  int min_ranks = 1;     // With fewer, it saves and stops.
  std::string join;      // The job that this process is to join, until it has caught up with it.
};

// Starts nothing. Throws an InputError that names each wrong value and its source.
Settings read_settings(const Options& options = {});

}  // namespace lockstep::dist
