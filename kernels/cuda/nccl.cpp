// NCCL, driven so that no call waits for another rank: a failure elsewhere can always end the wait,
// and a watchdog can always get in to abort. Where NCCL must block, a thread of ours waits in it.
#include <nccl.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "lockstep/kernels/cuda/communicator.h"
#include "lockstep/kernels/cuda/gate.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"
#include "lockstep/kernels/os/shared_library.h"

namespace lockstep::kernels::cuda {
namespace {

// A rank that dies may close NCCL's sockets well before its others, as the driver is slow to let go
// of a process. A network error is kept back this long, so that the owner can name that rank first.
constexpr std::chrono::seconds kNetworkErrorDelay{3};

// Before 2.24, a non-blocking call ends its thread with cudaSetDevice(0), which leaves a context of
// about 500 MiB on GPU 0.
constexpr int kFirstNonBlockingVersion = 22400;

struct NcclApi {
  SharedLibrary library{"NCCL", "libnccl.so.2"};
  LOCKSTEP_IMPORT(ncclGetVersion);
  LOCKSTEP_IMPORT(ncclGetErrorString);
  LOCKSTEP_IMPORT(ncclGetLastError);
  LOCKSTEP_IMPORT(ncclGetUniqueId);
  LOCKSTEP_IMPORT(ncclCommInitRankConfig);
  LOCKSTEP_IMPORT(ncclCommGetAsyncError);
  LOCKSTEP_IMPORT(ncclCommFinalize);
  LOCKSTEP_IMPORT(ncclCommDestroy);
  LOCKSTEP_IMPORT(ncclCommAbort);
  LOCKSTEP_IMPORT(ncclAllReduce);
  LOCKSTEP_IMPORT(ncclBroadcast);
  LOCKSTEP_IMPORT(ncclAllGather);
  LOCKSTEP_IMPORT(ncclReduceScatter);
  LOCKSTEP_IMPORT(ncclGroupStart);
  LOCKSTEP_IMPORT(ncclGroupEnd);
  LOCKSTEP_IMPORT(ncclSend);
  LOCKSTEP_IMPORT(ncclRecv);
};

const NcclApi& nccl_api() {
  static const NcclApi api;
  return api;
}

std::string describe_nccl_error(ncclResult_t status) {
  const std::string detail = nccl_api().ncclGetLastError(nullptr);
  return fmt::format("{}{}{}", nccl_api().ncclGetErrorString(status), detail.empty() ? "" : ": ",
                     detail);
}

void check_nccl(ncclResult_t status, const char* call) {
  LOCKSTEP_REQUIRE(status == ncclSuccess,
                   "{} failed: {}. NCCL_DEBUG=WARN tells more; --backend tcp does without NCCL",
                   call, describe_nccl_error(status));
}

int nccl_version() {
  int version = 0;
  check_nccl(nccl_api().ncclGetVersion(&version), "ncclGetVersion");
  return version;
}

// The variable overrides what a communicator asks for.
bool nccl_will_block() {
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  return nccl_version() < kFirstNonBlockingVersion || (forced != nullptr && *forced == '1');
}

bool is_nccl_error(ncclResult_t status) {
  return status != ncclSuccess && status != ncclInProgress;
}

ncclDataType_t nccl_type(DType dtype) {
  constexpr ncclDataType_t kTypes[] = {ncclFloat32, ncclBfloat16, ncclInt64, ncclInt32, ncclUint8};
  return kTypes[static_cast<int>(dtype)];
}

ncclRedOp_t nccl_reduction(Communicator::Reduction reduction) {
  constexpr ncclRedOp_t kReductions[] = {ncclSum, ncclAvg, ncclMin, ncclMax};
  return kReductions[static_cast<int>(reduction)];
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(cudaStream_t stream, std::function<void()> check)
      : stream_(stream), check_(std::move(check)) {}

  ~NcclCommunicator() override {
    const bool is_sound = connected_ && !aborted_ && !network_error_;
    if (is_sound && std::uncaught_exceptions() == exceptions_at_birth_) close();
    abort();
  }

  void connect(const Id& id, int rank, int ranks) {
    ncclUniqueId unique;
    static_assert(sizeof unique == sizeof id);
    std::memcpy(&unique, id.data(), sizeof unique);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocks_ ? 1 : 0;
    call("ncclCommInitRankConfig", [=](ncclComm_t& comm, cudaStream_t) mutable {
      return nccl_api().ncclCommInitRankConfig(&comm, ranks, unique, rank, &config);
    });
    connected_ = true;
  }

  void all_reduce(void* data, size_t count, DType dtype, Reduction reduction) override {
    call("ncclAllReduce", [=](ncclComm_t comm, cudaStream_t stream) {
      return nccl_api().ncclAllReduce(data, data, count, nccl_type(dtype),
                                      nccl_reduction(reduction), comm, stream);
    });
  }

  void broadcast(void* data, size_t bytes, int root) override {
    call("ncclBroadcast", [=](ncclComm_t comm, cudaStream_t stream) {
      return nccl_api().ncclBroadcast(data, data, bytes, ncclUint8, root, comm, stream);
    });
  }

  void all_gather(void* out, const void* in, size_t bytes_per_rank) override {
    call("ncclAllGather", [=](ncclComm_t comm, cudaStream_t stream) {
      return nccl_api().ncclAllGather(in, out, bytes_per_rank, ncclUint8, comm, stream);
    });
  }

  void reduce_scatter(void* out, const void* in, size_t count_per_rank, DType dtype,
                      Reduction reduction) override {
    call("ncclReduceScatter", [=](ncclComm_t comm, cudaStream_t stream) {
      return nccl_api().ncclReduceScatter(in, out, count_per_rank, nccl_type(dtype),
                                          nccl_reduction(reduction), comm, stream);
    });
  }

  void start_exchange(const Transfer* transfers, size_t count) override {
    enter();
    const auto exchange = [all = std::vector(transfers, transfers + count)](ncclComm_t comm,
                                                                            cudaStream_t stream) {
      const NcclApi& api = nccl_api();
      ncclResult_t status = api.ncclGroupStart();
      if (status != ncclSuccess) return status;
      for (const auto& [data, bytes, peer, send] : all) {
        if (is_nccl_error(status)) break;
        status = send ? api.ncclSend(data, bytes, ncclUint8, peer, comm, stream)
                      : api.ncclRecv(data, bytes, ncclUint8, peer, comm, stream);
      }
      const ncclResult_t ended = api.ncclGroupEnd();
      return is_nccl_error(status) ? status : ended;
    };
    const ncclResult_t started = unless_aborted([&] { return start(exchange); });
    if (started != ncclInProgress) check_nccl(started, "ncclSend or ncclRecv");
  }

  bool is_queued() override {
    enter();
    const ncclResult_t status = unless_aborted([&] { return state(); });
    if (status != ncclInProgress) check_nccl(status, "ncclSend or ncclRecv");
    return status == ncclSuccess;
  }

  std::string error() override {
    if (aborted_) return {};
    enter();
    const std::lock_guard lock(mutex_);
    const ncclResult_t status =
        aborted_ ? ncclSuccess : delaying_network_errors([&] { return state(); });
    return is_nccl_error(status) ? describe_nccl_error(status) : "";
  }

  void abort() noexcept override {
    {
      // Waits for whoever is inside NCCL. The lock is not kept, as aborting can take long.
      const std::lock_guard lock(mutex_);
      if (aborted_.exchange(true)) return;
    }
    // To abort would free the communicator under that thread, so it is left to the process's end.
    if (is_inside(std::chrono::seconds(1))) return;
    const ncclComm_t doomed = *comm_;
    if (doomed == nullptr) return;
    enter_to_release();
    if (const ncclResult_t status = api_.ncclCommAbort(doomed); is_nccl_error(status)) {
      log_notice("ncclCommAbort failed: " + describe_nccl_error(status));
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct NetworkError {
    ncclResult_t status;
    Clock::time_point due;
  };

  // `nccl_call` takes the communicator and the stream. It may outlive this object.
  template <class Call>
  ncclResult_t start(Call nccl_call) {
    if (!blocks_) return nccl_call(*comm_, stream_);
    std::packaged_task task([nccl_call, comm = comm_, stream = stream_]() mutable {
      enter_to_release();
      return nccl_call(*comm, stream);
    });
    std::future<ncclResult_t> result = task.get_future();
    std::thread(std::move(task)).detach();
    blocked_call_ = std::move(result);
    return ncclInProgress;
  }

  bool is_inside(std::chrono::seconds even_after = {}) const {
    return blocked_call_.valid() && blocked_call_.wait_for(even_after) != std::future_status::ready;
  }

  ncclResult_t state() {
    if (is_inside()) return ncclInProgress;
    if (blocked_call_.valid() && is_nccl_error(blocked_call_.get())) return blocked_call_.get();
    ncclResult_t pending = ncclSuccess;
    const ncclResult_t status = api_.ncclCommGetAsyncError(*comm_, &pending);
    return status == ncclSuccess ? pending : status;
  }

  template <class Call>
  ncclResult_t delaying_network_errors(const Call& nccl_call) {
    if (!network_error_) {
      const ncclResult_t status = nccl_call();
      if (status != ncclRemoteError && status != ncclSystemError) return status;
      network_error_ = NetworkError{status, Clock::now() + kNetworkErrorDelay};
    }
    return Clock::now() < network_error_->due ? ncclInProgress : network_error_->status;
  }

  template <class Call>
  ncclResult_t unless_aborted(const Call& nccl_call) {
    {
      const std::lock_guard lock(mutex_);
      if (!aborted_) return delaying_network_errors(nccl_call);
    }
    check_();  // Throws the cause, if the owner knows one.
    fail("the NCCL communicator was aborted: form a new process group");
  }

  // Returns when the operation is on the stream: only then may an event follow it.
  template <class Call>
  void call(const char* name, const Call& nccl_call) {
    enter();
    ncclResult_t status = unless_aborted([&] { return start(nccl_call); });
    for (const auto begun = Clock::now(); status == ncclInProgress;) {
      check_();
      if (Clock::now() - begun < std::chrono::milliseconds(1)) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
      status = unless_aborted([&] { return state(); });
    }
    check_nccl(status, name);
  }

  // Lets queued operations finish. If they do not in time, the destructor aborts instead.
  void close() noexcept {
    enter_to_release();
    const auto deadline = Clock::now() + std::chrono::seconds(120);
    ncclResult_t status =
        start([](ncclComm_t comm, cudaStream_t) { return nccl_api().ncclCommFinalize(comm); });
    if (status == ncclSuccess) status = state();
    while (status == ncclInProgress && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      status = state();
    }
    if (status != ncclSuccess) {
      return log_notice("ncclCommFinalize did not finish: " + describe_nccl_error(status));
    }
    status = api_.ncclCommDestroy(std::exchange(*comm_, nullptr));
    if (is_nccl_error(status)) log_notice("ncclCommDestroy failed: " + describe_nccl_error(status));
  }

  const NcclApi& api_ = nccl_api();
  cudaStream_t stream_;
  std::function<void()> check_;
  std::mutex mutex_;
  const bool blocks_ = nccl_will_block();
  const std::shared_ptr<ncclComm_t> comm_ = std::make_shared<ncclComm_t>();
  std::shared_future<ncclResult_t> blocked_call_;  // The latest.
  std::optional<NetworkError> network_error_;
  const int exceptions_at_birth_ = std::uncaught_exceptions();
  bool connected_ = false;
  std::atomic<bool> aborted_{false};
};

}  // namespace

Communicator::Id make_nccl_id() {
  enter();
  ncclUniqueId unique;
  check_nccl(nccl_api().ncclGetUniqueId(&unique), "ncclGetUniqueId");
  Communicator::Id id;
  std::memcpy(id.data(), &unique, sizeof id);
  return id;
}

std::unique_ptr<Communicator> connect_nccl(const Communicator::Id& id, int rank, int ranks,
                                           void* stream, std::function<void()> check) {
  auto communicator =
      std::make_unique<NcclCommunicator>(static_cast<cudaStream_t>(stream), std::move(check));
  communicator->connect(id, rank, ranks);
  return communicator;
}

}  // namespace lockstep::kernels::cuda

lockstep::gpu::Library lockstep::gpu::nccl() {
  try {
    const int version = kernels::cuda::nccl_version();
    return {fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)};
  } catch (const Error& error) {
    return {.problem = error.what()};
  }
}
