// The GPU's memory, streams, events and graphs.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "lockstep/kernels/cuda/communicator.h"
#include "lockstep/kernels/cuda/gate.h"
#include "lockstep/kernels/cuda/kernels.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::kernels {
namespace cuda {
namespace {

constexpr size_t kStagingBytes = size_t{1} << 20;
constexpr int kUploadSlots = 8;

std::atomic<size_t> bytes_taken_at_start{0};

// Non-blocking, so that they neither wait for the legacy stream nor refuse to be captured.
struct Streams {
  cudaStream_t compute = nullptr, communication = nullptr;

  Streams() {
    int lowest = 0, highest = 0;
    LOCKSTEP_CUDA(cudaDeviceGetStreamPriorityRange, &lowest, &highest);
    LOCKSTEP_CUDA(cudaStreamCreateWithPriority, &compute, cudaStreamNonBlocking, lowest);
    // Other ranks wait for a collective, so it goes ahead of queued blocks.
    LOCKSTEP_CUDA(cudaStreamCreateWithPriority, &communication, cudaStreamNonBlocking, highest);
  }
  cudaStream_t operator[](Stream stream) const {
    return stream == Stream::compute ? compute : communication;
  }
};

class CudaEvent final : public GpuEvent {
 public:
  explicit CudaEvent(const Streams& streams) : streams_(streams) {
    LOCKSTEP_CUDA(cudaEventCreateWithFlags, &event_, cudaEventDisableTiming);
  }
  ~CudaEvent() override { LOCKSTEP_CUDA_RELEASE(cudaEventDestroy, event_); }

  void record(Stream stream) override { LOCKSTEP_CUDA(cudaEventRecord, event_, streams_[stream]); }
  void hold(Stream stream) override {
    LOCKSTEP_CUDA(cudaStreamWaitEvent, streams_[stream], event_, 0);
  }
  bool reached() override {
    enter();
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) return false;
    check(status, "cudaEventQuery");
    return true;
  }
  void wait() override { LOCKSTEP_CUDA(cudaEventSynchronize, event_); }

 private:
  const Streams& streams_;
  cudaEvent_t event_ = nullptr;
};

class CudaGraph final : public GpuGraph {
 public:
  CudaGraph(cudaGraph_t graph, cudaStream_t stream, std::vector<PinnedMemory> constants)
      : stream_(stream), constants_(std::move(constants)) {
    enter();
    // Or recorded collectives would lose the communication stream's priority.
    const cudaError_t status =
        cudaGraphInstantiateWithFlags(&executable_, graph, cudaGraphInstantiateFlagUseNodePriority);
    LOCKSTEP_CUDA_RELEASE(cudaGraphDestroy, graph);
    check(status, "cudaGraphInstantiate");
  }
  ~CudaGraph() override {
    LOCKSTEP_CUDA_RELEASE(cudaStreamSynchronize, stream_);  // A launch may still read constants_.
    LOCKSTEP_CUDA_RELEASE(cudaGraphExecDestroy, executable_);
  }
  void launch() override { LOCKSTEP_CUDA(cudaGraphLaunch, executable_, stream_); }

 private:
  cudaStream_t stream_;
  std::vector<PinnedMemory> constants_;
  cudaGraphExec_t executable_ = nullptr;
};

class CudaRuntime final : public GpuRuntime {
 public:
  CudaRuntime() {
    for (UploadSlot& slot : slots_) slot = {pin(kStagingBytes), make_event()};
    // A 256th of the card: enough to unfold a whole batch of most convolutions at once.
    constexpr size_t kMiB = size_t{1} << 20;
    context_.stream = streams_.compute;
    context_.workspace_bytes = std::clamp<size_t>(card().memory_bytes / 256 / kMiB, 2, 256) * kMiB;
    LOCKSTEP_CUDA(cudaMalloc, &context_.workspace, context_.workspace_bytes);
    context_.fault = new (fault_memory_.get()) IndexFault{};
    bytes_taken_at_start = card().memory_bytes - std::min(free_bytes(), card().memory_bytes);
  }

  const Context& context() const { return context_; }

  void* allocate(size_t bytes) override {
    enter();
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      (void)cudaGetLastError();
      return nullptr;
    }
    check(status, "cudaMalloc");
    return memory;
  }

  void release(void* memory) noexcept override { LOCKSTEP_CUDA_RELEASE(cudaFree, memory); }

  size_t free_bytes() override {
    size_t available = 0, total = 0;
    LOCKSTEP_CUDA(cudaMemGetInfo, &available, &total);
    return available;
  }

  // Fills a ring of pinned slots, so the host waits only when it is a whole ring ahead.
  void upload(void* device, const void* host, size_t bytes) override {
    const std::lock_guard lock(upload_mutex_);
    for (size_t done = 0, part = 0; done < bytes; done += part) {
      part = std::min(bytes - done, kStagingBytes);
      std::byte* staged = capturing_ ? constants_.emplace_back(pin(part)).get() : reserve(part);
      std::memcpy(staged, static_cast<const std::byte*>(host) + done, part);
      copy_async(Stream::compute, static_cast<std::byte*>(device) + done, staged, part);
    }
  }

  void download(void* host, const void* device, size_t bytes) override {
    refuse_in_capture();
    const std::lock_guard lock(download_mutex_);
    for (size_t done = 0, part = 0; done < bytes; done += part) {
      part = std::min(bytes - done, kStagingBytes);
      copy_async(Stream::compute, landing_.get(), static_cast<const std::byte*>(device) + done,
                 part);
      LOCKSTEP_CUDA(cudaStreamSynchronize, streams_.compute);
      std::memcpy(static_cast<std::byte*>(host) + done, landing_.get(), part);
    }
    check_results();
  }

  void synchronize() override {
    refuse_in_capture();
    const std::lock_guard lock(download_mutex_);
    LOCKSTEP_CUDA(cudaStreamSynchronize, streams_.compute);
    LOCKSTEP_CUDA(cudaStreamSynchronize, streams_.communication);
    check_results();
  }

  std::unique_ptr<GpuEvent> make_event() override { return std::make_unique<CudaEvent>(streams_); }

  PinnedMemory pin(size_t bytes) override {
    void* memory = nullptr;
    LOCKSTEP_CUDA(cudaHostAlloc, &memory, std::max<size_t>(bytes, 1), cudaHostAllocMapped);
    return {static_cast<std::byte*>(memory),
            [](std::byte* pinned) { LOCKSTEP_CUDA_RELEASE(cudaFreeHost, pinned); }};
  }

  void copy_async(Stream stream, void* to, const void* from, size_t bytes) override {
    if (bytes == 0) return;
    LOCKSTEP_CUDA(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, streams_[stream]);
  }

  // The relaxed mode lets the allocator grow during a capture, and leaves other threads alone.
  std::unique_ptr<GpuGraph> capture(const std::function<void()>& work) override {
    LOCKSTEP_REQUIRE(!capturing_, "a CUDA graph is being recorded already");
    LOCKSTEP_CUDA(cudaStreamBeginCapture, streams_.compute, cudaStreamCaptureModeRelaxed);
    capturing_ = true;
    cudaGraph_t graph = nullptr;
    try {
      work();
    } catch (...) {
      if (end_capture(graph) == cudaSuccess) LOCKSTEP_CUDA_RELEASE(cudaGraphDestroy, graph);
      (void)cudaGetLastError();
      constants_.clear();
      throw;
    }
    const cudaError_t status = end_capture(graph);
    std::vector<PinnedMemory> constants = std::exchange(constants_, {});
    check(status, "cudaStreamEndCapture");
    return std::make_unique<CudaGraph>(graph, streams_.compute, std::move(constants));
  }

  bool capturing() const override { return capturing_; }

  Communicator::Id make_communicator_id() override { return make_nccl_id(); }

  std::unique_ptr<Communicator> connect(const Communicator::Id& id, int rank, int ranks,
                                        std::function<void()> check) override {
    return connect_nccl(id, rank, ranks, streams_.communication, std::move(check));
  }

  void add_result_check(std::weak_ptr<std::function<void()>> check) override {
    const std::lock_guard lock(download_mutex_);
    std::erase_if(result_checks_, [](const auto& old) { return old.expired(); });
    result_checks_.push_back(std::move(check));
  }

 private:
  struct UploadSlot {
    PinnedMemory memory;
    std::unique_ptr<GpuEvent> emptied;
  };

  std::byte* reserve(size_t bytes) {
    if (slot_used_ + bytes > kStagingBytes) {
      slots_[slot_].emptied->record(Stream::compute);
      slot_ = (slot_ + 1) % kUploadSlots;
      slot_used_ = 0;
      slots_[slot_].emptied->wait();
    }
    return slots_[slot_].memory.get() +
           std::exchange(slot_used_, (slot_used_ + bytes + 255) / 256 * 256);
  }

  cudaError_t end_capture(cudaGraph_t& graph) noexcept {
    enter_to_release();
    capturing_ = false;
    return cudaStreamEndCapture(streams_.compute, &graph);
  }

  void refuse_in_capture() const {
    LOCKSTEP_REQUIRE(!capturing_,
                     "a step that is recorded as a CUDA graph cannot wait for the GPU or read a "
                     "value from it, as item() does: move that out of the step, or train without "
                     "the graph");
  }

  void check_results() {
    for (const auto& registered : result_checks_) {
      if (const auto check = registered.lock()) (*check)();
    }
    raise_fault(*context_.fault);
  }

  Streams streams_;
  Context context_{};
  PinnedMemory fault_memory_ = pin(sizeof(IndexFault));  // Kernels write straight to the host.

  std::mutex upload_mutex_;
  UploadSlot slots_[kUploadSlots];
  int slot_ = 0;
  size_t slot_used_ = 0;

  std::mutex download_mutex_;
  PinnedMemory landing_ = pin(kStagingBytes);
  std::vector<std::weak_ptr<std::function<void()>>> result_checks_;

  std::atomic<bool> capturing_{false};
  std::vector<PinnedMemory> constants_;  // What was uploaded during this capture.
};

const Backend* start_gpu() {
  static Table table{};
  for (const auto add : {add_elementwise, add_reductions, add_gemm, add_indexing, add_softmax,
                         add_layer_norm, add_attention, add_conv, add_pool, add_update, add_noise,
                         add_sort, add_lstm, add_batch_norm, add_transformer}) {
    add(table);
  }
  auto* runtime = new CudaRuntime;
  return new Backend{table, *runtime, runtime->context()};
}

}  // namespace

int64_t max_blocks() {
  static const int64_t count = [] {
    int processors = 0;
    LOCKSTEP_CUDA(cudaDeviceGetAttribute, &processors, cudaDevAttrMultiProcessorCount,
                  card().index);
    return int64_t{32} * processors;
  }();
  return count;
}

std::unique_lock<std::mutex> lock_workspace() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

}  // namespace cuda

const Backend& cuda_backend() {
  cuda::enter();
  static const Backend* backend = cuda::start_gpu();  // Never destroyed: tensors may outlive main.
  return *backend;
}

}  // namespace lockstep::kernels

size_t lockstep::gpu::context_bytes() { return kernels::cuda::bytes_taken_at_start; }
