#pragma once

#include "lockstep/dist/settings.h"

// Reading the program's options and the launchers' variables.
namespace lockstep::dist::detail {

// A setting's text and where it came from. Each reader throws an InputError that names both.
struct SettingValue {
  // Empty if the variable is unset or empty.
  static std::optional<SettingValue> variable(const char* name);

  int integer(int least, int most) const;
  double number(double least, double most) const;
  // "RANK=3"
  std::string to_string() const;
  [[noreturn]] void refuse(const std::string& expected) const;

  std::string text, source;
};

constexpr int kMostRanks = 4096;

// Sets the launcher, the ranks and the sizes, with their entries.
void read_identity(const Options& options, Settings& settings);

// Sets `elastic`, `min_ranks` and `join`, once all else is known.
void read_elasticity(Settings& settings);

// How the ranks find rank 0.
struct InitMethod {
  enum class Kind : uint8_t {
    address,      // It listens at host:port.
    torch_store,  // It takes any port, and publishes it in torchrun's store at host:port,
    file,         // or in the file at `path`,
    mpi,          // or by an MPI broadcast.
  };
  Kind kind = Kind::address;
  std::string host;
  int port = 0;
  std::string path;
  std::string job;                       // Tells this job from another that derived the same port.
  std::vector<std::string> other_hosts;  // Where rank 0 may be, if not on `host`.
  std::string advice;                    // For a rank that has long waited.
};

// Empty unless it is a valid tcp:// or file:// URL.
std::optional<InitMethod> parse_init_method(const std::string& url);
std::string without_brackets(const std::string& host);
// The hosts of a list such as "n[01-03,07],gpu1", up to kMostRanks; none if it is malformed.
std::vector<std::string> slurm_hosts(const std::string& list);
// The first of them, or nothing.
std::string first_slurm_host(const std::string& list);
InitMethod choose_init_method(const Settings& settings);

}  // namespace lockstep::dist::detail
