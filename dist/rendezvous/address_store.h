#pragma once

#include <memory>

#include "lockstep/dist/rendezvous/deadline.h"
#include "lockstep/dist/rendezvous/init_method.h"

namespace lockstep::dist::detail {

constexpr size_t kLongestPosting = 4096;

// A place where rank 0 posts where it listens. What is found there may be left from an earlier
// job, so ranks read it again until a handshake confirms it.
class Noticeboard {
 public:
  virtual ~Noticeboard() = default;
  // "the file /tmp/job"
  virtual std::string name() const = 0;
  virtual void post(const std::string& posting) = 0;
  // Empty if there is none yet.
  virtual std::string read() = 0;

  // Where nothing says whether the job spans machines, rank 0 listens on loopback until asked.
  virtual bool takes_requests() const { return false; }
  virtual void request_outside_access() {}
  virtual bool outside_access_requested() { return false; }
};

// Rank 0's board removes its posting when it is destroyed.
std::unique_ptr<Noticeboard> make_file_board(const std::string& path);
std::unique_ptr<Noticeboard> make_torch_store_board(const Venue& venue, Patience& patience);

}  // namespace lockstep::dist::detail
