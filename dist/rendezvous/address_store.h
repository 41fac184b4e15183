#pragma once

#include <memory>
#include <string>

#include "lockstep/dist/os/clock.h"
#include "lockstep/dist/rendezvous/variables.h"

namespace lockstep::dist::detail {

constexpr size_t kMostPublishedBytes = 4096;

// A place where rank 0 publishes where it listens. What is found there may be left from an earlier
// job, so ranks read it again until a handshake confirms it.
class AddressStore {
 public:
  virtual ~AddressStore() = default;
  // "the file /tmp/job"
  virtual std::string name() const = 0;
  virtual void publish(const std::string& published) = 0;
  // Empty if there is none yet.
  virtual std::string read() = 0;

  // Where nothing says whether the job spans machines, a file store lets rank 0 listen on
  // loopback until it is asked.
  virtual void request_outside_access() {}
  virtual bool outside_access_requested() { return false; }
};

// Rank 0's file store removes the file when it is destroyed.
std::unique_ptr<AddressStore> make_file_store(const std::string& path);
std::unique_ptr<AddressStore> make_torch_store(const InitMethod& method, Deadline& deadline);

}  // namespace lockstep::dist::detail
