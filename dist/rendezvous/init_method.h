#pragma once

#include "lockstep/dist/settings.h"

namespace lockstep::dist::detail {

// How the ranks find rank 0.
struct Venue {
  enum class Kind : uint8_t {
    address,      // It listens at host:port.
    torch_store,  // It takes any port, and posts it in torchrun's store at host:port,
    file,         // or in the file at `path`,
    mpi,          // or by an MPI broadcast.
  };
  Kind kind = Kind::address;
  std::string host;
  int port = 0;
  std::string path;
  std::string job;  // Tells this job from another that derived the same port.
};

// Empty unless it is a valid tcp:// or file:// URL.
std::optional<Venue> parse_init_method(const std::string& url);
// The first of a list such as "n[01-03,07],gpu1"; empty if it is malformed.
std::string first_slurm_host(const std::string& list);
Venue choose_venue(const Settings& settings);

}  // namespace lockstep::dist::detail
