#pragma once

#include <memory>

#include "lockstep/dist/transport/call.h"

// The seam between the queue and whatever moves data that our own transports cannot or should not:
// NCCL, MPI, or staging of GPU tensors through host memory. A call goes through these stages:
//
//   DataBackend::begin -> ready? -> our transports -> launch -> finished? -> join
//
// Our transports always compare the ranks' signatures, so launch is never reached by ranks that
// disagree. If the back end is `staged` they also move the data, between the call's tensors.
namespace lockstep::dist::detail {

// One call in a back end's hands. The queue's lock is held for all but join and the destructor.
// Any of them may throw, which fails the job.
class Operation {
 public:
  virtual ~Operation() = default;
  // Polled until true: staged inputs have reached the host.
  virtual bool ready() { return true; }
  // Called once, in queue order among collectives; adjacent exchanges launch in order too.
  virtual void launch() = 0;
  // Polled until true. Work that a stream orders is finished as soon as it is launched.
  virtual bool finished() { return true; }
  // From Work::wait on the caller's thread, perhaps more than once, and not at all if the handle is
  // dropped: makes the compute stream wait for the result.
  virtual void join() {}
};

class DataBackend {
 public:
  virtual ~DataBackend() = default;
  virtual const char* name() const = 0;  // A literal, for traces.
  virtual bool staged() const { return false; }
  // False keeps the group from starting a progress thread.
  virtual bool allows_thread() const { return true; }

  // On the caller's thread, in call order. `call` outlives the operation. A staged back end
  // replaces its tensors with host tensors of the same dtypes and lengths, and holds the originals.
  virtual std::unique_ptr<Operation> begin(Call& call) = 0;

  // On the monitor's thread, at any moment. `check` comes with each heartbeat, and throws to fail
  // the job. `abort` comes once when the job has failed, to release whoever waits for the device.
  virtual void check() {}
  virtual void abort() noexcept {}
};

}  // namespace lockstep::dist::detail
