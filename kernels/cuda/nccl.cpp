// NCCL in its non-blocking mode: no call waits for another rank, so a failure elsewhere can always
// end the wait, and a watchdog can always get in to abort.
#include <nccl.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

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
    config.blocking = 0;
    call("ncclCommInitRankConfig",
         [&] { return api_.ncclCommInitRankConfig(&comm_, ranks, unique, rank, &config); });
    connected_ = true;
  }

  void all_reduce(void* data, size_t count, DType dtype, Reduction reduction) override {
    call("ncclAllReduce", [&] {
      return api_.ncclAllReduce(data, data, count, nccl_type(dtype), nccl_reduction(reduction),
                                comm_, stream_);
    });
  }

  void broadcast(void* data, size_t bytes, int root) override {
    call("ncclBroadcast",
         [&] { return api_.ncclBroadcast(data, data, bytes, ncclUint8, root, comm_, stream_); });
  }

  void all_gather(void* out, const void* in, size_t bytes_per_rank) override {
    call("ncclAllGather",
         [&] { return api_.ncclAllGather(in, out, bytes_per_rank, ncclUint8, comm_, stream_); });
  }

  void reduce_scatter(void* out, const void* in, size_t count_per_rank, DType dtype,
                      Reduction reduction) override {
    call("ncclReduceScatter", [&] {
      return api_.ncclReduceScatter(in, out, count_per_rank, nccl_type(dtype),
                                    nccl_reduction(reduction), comm_, stream_);
    });
  }

  void start_exchange(const Transfer* transfers, size_t count) override {
    enter();
    const ncclResult_t started = unless_aborted([&] {
      ncclResult_t status = api_.ncclGroupStart();
      if (status != ncclSuccess) return status;
      for (size_t i = 0; i < count && !is_nccl_error(status); ++i) {
        const auto& [data, bytes, peer, send] = transfers[i];
        status = send ? api_.ncclSend(data, bytes, ncclUint8, peer, comm_, stream_)
                      : api_.ncclRecv(data, bytes, ncclUint8, peer, comm_, stream_);
      }
      const ncclResult_t ended = api_.ncclGroupEnd();
      return is_nccl_error(status) ? status : ended;
    });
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
    ncclComm_t doomed = nullptr;
    {
      // Waits for whoever is inside NCCL. The lock is not kept, as aborting can take long.
      const std::lock_guard lock(mutex_);
      if (aborted_.exchange(true)) return;
      doomed = comm_;
    }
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

  ncclResult_t state() {
    ncclResult_t pending = ncclSuccess;
    const ncclResult_t status = api_.ncclCommGetAsyncError(comm_, &pending);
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
    ncclResult_t status = unless_aborted(nccl_call);
    for (const auto start = Clock::now(); status == ncclInProgress;) {
      check_();
      if (Clock::now() - start < std::chrono::milliseconds(1)) {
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
    ncclResult_t status = api_.ncclCommFinalize(comm_);
    if (status == ncclSuccess) status = state();
    while (status == ncclInProgress && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      status = state();
    }
    if (status != ncclSuccess) return;
    status = api_.ncclCommDestroy(std::exchange(comm_, nullptr));
    if (is_nccl_error(status)) log_notice("ncclCommDestroy failed: " + describe_nccl_error(status));
  }

  const NcclApi& api_ = nccl_api();
  cudaStream_t stream_;
  std::function<void()> check_;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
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
    int version = 0;
    kernels::cuda::check_nccl(kernels::cuda::nccl_api().ncclGetVersion(&version), "ncclGetVersion");
    return {fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)};
  } catch (const Error& error) {
    return {.problem = error.what()};
  }
}
