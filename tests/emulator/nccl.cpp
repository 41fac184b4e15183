// NCCL between real processes, through shared memory. It behaves as badly as its manual allows:
// calls are "in progress" until polled, and only then reach the stream; an operation whose peer has
// died waits for ever; an aborted one leaves garbage; min and max lose NaN.
// EMULATOR_NCCL sets the version. Before 2.24, non-blocking calls leave a context on device 0.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "lockstep/kernels/detail/scalar.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/mailbox.h"

namespace emulator {

constexpr int kMaxRanks = 8;

struct NcclRegion {
  std::atomic<int> arrived;
  size_t identity[kMaxRanks];  // Of each rank's card and host.
  Mailbox mail[kMaxRanks][kMaxRanks];
};

// Shared with queued work, which may outlive the communicator.
struct NcclState {
  NcclRegion* region = nullptr;
  int rank = 0, ranks = 0;
  bool aborted = false, broken = false, blocks = false;
  int threads_inside = 0;
  int operations = 0;
  std::function<ncclResult_t()> in_progress;
  std::shared_ptr<int> graphs = std::make_shared<int>();  // Each recorded operation holds a copy.

  ~NcclState() { munmap(region, sizeof *region); }
};

}  // namespace emulator

struct ncclComm {
  std::shared_ptr<emulator::NcclState> state;
  std::thread listener;
};

namespace emulator {
namespace {

using Bytes = std::vector<std::byte>;
using namespace lockstep::kernels;

// Every operation is an exchange of one letter, each way, with each of its peers.
struct NcclOperation {
  size_t heading = 0;  // What both ends must agree on.
  std::map<int, std::vector<std::pair<const void*, size_t>>> sends;
  std::map<int, size_t> receives;
  std::function<void(const std::map<int, Bytes>& letters)> finish;
};

class NcclRun {
 public:
  NcclRun(std::shared_ptr<NcclState> state, NcclOperation operation, bool recorded)
      : state_(std::move(state)),
        operation_(std::move(operation)),
        in_graph_(recorded ? state_->graphs : nullptr) {}

  bool operator()() {
    if (state_->aborted) return true;
    if (out_.empty()) begin();
    if (state_->broken) return false;
    bool complete = true;
    for (auto& [peer, letter] : out_) {
      complete &= move(peer, letter, in_[peer]);
    }
    if (complete) operation_.finish(in_);
    return complete;
  }

 private:
  void begin() {
    if ((has_fault("nccl_breaks") || has_fault("nccl_hangs")) && state_->rank == 1 &&
        ++state_->operations == 5) {
      state_->broken = true;
    }
    for (auto& [peer, parts] : operation_.sends) {
      Bytes& letter = out_[peer];
      for (const auto& [data, bytes] : parts) {
        letter.insert(letter.end(), static_cast<const std::byte*>(data),
                      static_cast<const std::byte*>(data) + bytes);
      }
      in_[peer].resize(operation_.receives[peer]);
      progress_[peer].heading = operation_.heading + letter.size();
    }
  }

  bool move(int peer, const Bytes& out, Bytes& in) {
    constexpr size_t kHeading = sizeof(size_t);
    Mailbox &outbox = state_->region->mail[state_->rank][peer],
            &inbox = state_->region->mail[peer][state_->rank];
    auto& [heading, their_heading, sent, received] = progress_[peer];
    if (sent < kHeading)
      sent += outbox.write(reinterpret_cast<std::byte*>(&heading) + sent, kHeading - sent);
    if (sent >= kHeading)
      sent += outbox.write(out.data() + (sent - kHeading), kHeading + out.size() - sent);
    if (received < kHeading) {
      received +=
          inbox.read(reinterpret_cast<std::byte*>(&their_heading) + received, kHeading - received);
      if (received < kHeading) return false;
      if (their_heading != operation_.heading + in.size())
        die("ranks issued different NCCL operations");
    }
    received += inbox.read(in.data() + (received - kHeading), kHeading + in.size() - received);
    return sent == kHeading + out.size() && received == kHeading + in.size();
  }

  struct Progress {
    size_t heading = 0, their_heading = 0, sent = 0, received = 0;
  };

  std::shared_ptr<NcclState> state_;
  NcclOperation operation_;
  std::shared_ptr<int> in_graph_;
  std::map<int, Bytes> out_, in_;
  std::map<int, Progress> progress_;
};

int nccl_version() {
  const char* version = std::getenv("EMULATOR_NCCL");
  return version != nullptr ? std::atoi(version) : has_fault("other_nccl") ? 22105 : 22809;
}

// How a call ends, once it has set `in_progress`.
ncclResult_t leave_call(NcclState& state, Lock& lock) {
  if (!state.blocks) {
    lock.unlock();
    if (nccl_version() < 22400) std::thread(cudaSetDevice, 0).join();
    return ncclInProgress;
  }
  ++state.threads_inside;
  ncclResult_t status = state.in_progress();
  for (; status == ncclInProgress; status = state.in_progress()) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(500));
    lock.lock();
  }
  --state.threads_inside;
  state.in_progress = nullptr;
  return status;
}

ncclResult_t submit(ncclComm_t comm, cudaStream_t stream, NcclOperation operation) {
  for (const auto& [peer, parts] : operation.sends) {
    for (const auto& [data, bytes] : parts) require_reachable(data, bytes, "an NCCL input");
  }
  Lock lock = begin_call();
  if (comm->state->in_progress) die("an NCCL call while the last one is still in progress");
  comm->state->in_progress = [=] {
    // Links open at their first use, and may not reach a card that this process cannot see.
    if (has_fault("nccl_cannot_reach"))
      return comm->state->rank == 1 ? ncclUnhandledCudaError : ncclInProgress;
    const NcclRun run(comm->state, operation, is_capturing(stream));
    return enqueue(stream, run, comm->state.get()) == cudaSuccess ? ncclSuccess : ncclInvalidUsage;
  };
  return leave_call(*comm->state, lock);
}

lockstep::DType dtype_of(ncclDataType_t type) { return static_cast<lockstep::DType>(type); }

template <class T>
void reduce_letters(const std::map<int, Bytes>& letters, ncclRedOp_t op, T* out, size_t count) {
  using Wide = Arithmetic<T>;
  const auto ranks = static_cast<Wide>(letters.size());
  for (size_t i = 0; i < count; ++i) {
    Wide total{};
    for (const auto& [rank, letter] : letters) {
      T element;
      std::memcpy(&element, letter.data() + i * sizeof element, sizeof element);
      Wide value = convert<Wide>(element);
      if (op == ncclAvg && !std::is_integral_v<T>)
        value *= convert<Wide>(convert<T>(static_cast<Wide>(1 / ranks)));
      if (rank == 0 || (op == ncclMin && (value < total || std::isnan(total))) ||
          (op == ncclMax && (value > total || std::isnan(total)))) {
        total = value;
      } else if (op == ncclSum || op == ncclAvg) {
        total = convert<Wide>(convert<T>(static_cast<Wide>(total + value)));
      }
    }
    if (op == ncclAvg && std::is_integral_v<T>) total /= ranks;
    out[i] = convert<T>(total);
  }
}

// Each rank gets `count` elements of every input: the first, or with `scatter` its own part.
ncclResult_t submit_reduction(const void* in, void* out, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, bool scatter, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * size_of(dtype_of(type));
  require_reachable(out, bytes, "an NCCL output");
  NcclOperation operation{size_t(1 + scatter + 2 * op + 8 * type) << 48};
  for (int peer = 0; peer < comm->state->ranks; ++peer) {
    operation.sends[peer] = {
        {static_cast<const std::byte*>(in) + (scatter ? peer * bytes : 0), bytes}};
    operation.receives[peer] = bytes;
  }
  operation.finish = [=](const std::map<int, Bytes>& letters) {
    with_dtype(dtype_of(type), [&](auto element) {
      reduce_letters(letters, op, static_cast<decltype(element)*>(out), count);
    });
  };
  return submit(comm, stream, std::move(operation));
}

// `out` gets the inputs of ranks `first` to `last`, one after the other.
ncclResult_t submit_gather(const void* in, void* out, size_t bytes, int first, int last,
                           ncclComm_t comm, cudaStream_t stream) {
  require_reachable(out, bytes * (last - first + 1), "an NCCL output");
  const auto gives = [&](int rank) { return rank >= first && rank <= last; };
  NcclOperation operation{size_t(100 + first * kMaxRanks + last) << 48};
  for (int peer = 0; peer < comm->state->ranks; ++peer) {
    operation.sends[peer] = {{in, gives(comm->state->rank) ? bytes : 0}};
    operation.receives[peer] = gives(peer) ? bytes : 0;
  }
  operation.finish = [=](const std::map<int, Bytes>& letters) {
    auto* to = static_cast<std::byte*>(out);
    for (const auto& [rank, letter] : letters) to = std::copy(letter.begin(), letter.end(), to);
  };
  return submit(comm, stream, std::move(operation));
}

struct NcclGroup {
  NcclOperation operation;
  std::map<int, std::vector<std::pair<void*, size_t>>> targets;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
};
thread_local std::unique_ptr<NcclGroup> open_group;

NcclGroup& group_with(int peer, ncclComm_t comm, cudaStream_t stream) {
  if (!open_group) die("only grouped sends and receives are emulated");
  open_group->comm = comm;
  open_group->stream = stream;
  open_group->operation.sends[peer];
  return *open_group;
}

// A GPU would have started the operation that a peer is now waiting in.
void listen_to_peers(NcclState& state) {
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(500))) {
    const Lock lock = lock_state();
    if (state.aborted) return;
    for (int peer = 0; peer < state.ranks; ++peer) {
      if (!state.region->mail[peer][state.rank].empty()) advance_owner(&state);
    }
  }
}

// As in NCCL, this lasts until all graphs that hold the communicator's operations are gone.
ncclResult_t end_communicator(ncclComm_t comm) {
  Lock lock = begin_call();
  if (comm->state->threads_inside > 0) die("a communicator ends while a thread is inside NCCL");
  comm->state->aborted = true;
  comm->state->in_progress = nullptr;
  while (comm->state->graphs.use_count() > 1) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
  lock.unlock();
  comm->listener.join();
  delete comm;
  return ncclSuccess;
}

}  // namespace
}  // namespace emulator

ncclResult_t ncclGetVersion(int* version) {
  *version = emulator::nccl_version();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t status) {
  if (status == ncclUnhandledCudaError) return "unhandled cuda error";
  return status == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

// The region has no name, so nothing is left behind when a rank is killed.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (emulator::has_fault("nccl_without_network")) return ncclInvalidUsage;
  const int file = memfd_create("emulated-nccl", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, sizeof(emulator::NcclRegion)) != 0) return ncclSystemError;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  using namespace emulator;
  if (ranks > kMaxRanks) die("only small communicators are emulated");
  if (has_fault("mig")) return ncclInvalidUsage;
  if (has_fault("killed_in_nccl") && rank == 1) raise(SIGKILL);
  const int file = open(id.internal, O_RDWR | O_CLOEXEC);
  void* mapped = mmap(nullptr, sizeof(NcclRegion), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) return ncclSystemError;
  close(file);

  Lock lock = begin_call();
  const auto state = std::make_shared<NcclState>();
  NcclRegion* region = state->region = static_cast<NcclRegion*>(mapped);
  state->rank = rank;
  state->ranks = ranks;
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  state->blocks = forced != nullptr ? *forced == '1' : config->blocking != 0;
  const char* host = std::getenv("NCCL_HOSTID");
  region->identity[rank] =
      std::hash<std::string_view>()(host != nullptr ? host : "") + current_card();
  ++region->arrived;
  state->in_progress = [=] {
    if (region->arrived < ranks) return ncclInProgress;
    const bool shared =
        std::count(region->identity, region->identity + ranks, region->identity[rank]) > 1;
    return shared ? ncclInvalidUsage : ncclSuccess;
  };
  *comm = new ncclComm{state, std::thread(listen_to_peers, std::ref(*state))};
  return leave_call(*state, lock);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  const auto lock = emulator::begin_call();
  emulator::NcclState& state = *comm->state;
  if (state.threads_inside > 0) emulator::die("two threads are inside NCCL");
  *status = state.in_progress ? state.in_progress() : ncclSuccess;
  if (*status != ncclInProgress) state.in_progress = nullptr;
  if (state.broken && emulator::has_fault("nccl_breaks")) {
    std::fputs("emulator: NCCL reports a network error\n", stderr);
    *status = ncclRemoteError;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  auto lock = emulator::begin_call();
  comm->state->in_progress = [comm] {
    return emulator::advance_owner(comm->state.get()) ? ncclInProgress : ncclSuccess;
  };
  return emulator::leave_call(*comm->state, lock);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return emulator::end_communicator(comm); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return emulator::end_communicator(comm); }

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return emulator::submit_reduction(in, out, count, type, op, false, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return emulator::submit_reduction(in, out, count, type, op, true, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return emulator::submit_gather(in, out, count * size_of(emulator::dtype_of(type)), root, root,
                                 comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return emulator::submit_gather(in, out, count * size_of(emulator::dtype_of(type)), 0,
                                 comm->state->ranks - 1, comm, stream);
}

ncclResult_t ncclGroupStart() {
  emulator::open_group = std::make_unique<emulator::NcclGroup>();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  emulator::NcclGroup& group = emulator::group_with(peer, comm, stream);
  group.operation.sends[peer].emplace_back(data, count * size_of(emulator::dtype_of(type)));
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const size_t bytes = count * size_of(emulator::dtype_of(type));
  emulator::require_reachable(data, bytes, "an NCCL output");
  emulator::NcclGroup& group = emulator::group_with(peer, comm, stream);
  group.targets[peer].emplace_back(data, bytes);
  group.operation.receives[peer] += bytes;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::unique_ptr<emulator::NcclGroup> group = std::move(emulator::open_group);
  if (group->comm == nullptr) return ncclSuccess;
  group->operation.finish = [targets = group->targets](const auto& letters) {
    for (const auto& [peer, parts] : targets) {
      const std::byte* from = letters.at(peer).data();
      for (const auto& [data, bytes] : parts) {
        std::memcpy(data, std::exchange(from, from + bytes), bytes);
      }
    }
  };
  return emulator::submit(group->comm, group->stream, std::move(group->operation));
}
