#include "lockstep/kernels/detail/backend.h"

#include <utility>

#include "lockstep/kernels/detail/check.h"

namespace lockstep {

void synchronize(Device device) { kernels::backend(device).runtime.synchronize(); }

void* compute_stream(Device device) { return kernels::backend(device).context.stream; }

namespace kernels {
namespace {
thread_local bool host_only = false;
}

void raise_fault(IndexFault& fault) {
  if (fault.kind == IndexFault::none) return;
  const IndexFault found = std::exchange(fault, {});
  if (found.kind == IndexFault::label) {
    fail<InputError>(
        "cross_entropy: label {} is out of range: the logits have {} classes, so labels must be 0 "
        "to {}, or ignore_index",
        found.index, found.limit, found.limit - 1);
  }
  fail<InputError>("index {} is out of range: the tensor or embedding has {} rows, numbered from 0",
                   found.index, found.limit);
}

HostOnlyScope::HostOnlyScope() : outer_(std::exchange(host_only, true)) {}
HostOnlyScope::~HostOnlyScope() { host_only = outer_; }
bool HostOnlyScope::active() { return host_only; }

}  // namespace kernels
}  // namespace lockstep
