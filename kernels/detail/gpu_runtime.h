#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "lockstep/kernels/detail/backend.h"

// What a GPU offers beyond Runtime: a second stream, events, pinned memory, recorded graphs and
// NCCL. No CUDA type appears here, so the layers above are the same in every build. Any thread
// outside a HostOnlyScope may call in.
namespace lockstep::kernels {

enum class Stream : uint8_t { compute, communication };

// A point in a stream's work. One that was never recorded counts as reached.
class GpuEvent {
 public:
  virtual ~GpuEvent() = default;
  virtual void record(Stream stream) = 0;
  // Later work on `stream` waits for the point last recorded. The host does not.
  virtual void hold(Stream stream) = 0;
  virtual bool reached() = 0;
  virtual void wait() = 0;
};

// Recorded work of both streams.
class GpuGraph {
 public:
  virtual ~GpuGraph() = default;
  // Queues it on the compute stream.
  virtual void launch() = 0;
};

// Host memory that copies can reach while the host does something else.
using PinnedMemory = std::shared_ptr<std::byte>;

// One NCCL communicator. Operations are queued on the communication stream; counts are elements.
class Communicator {
 public:
  using Id = std::array<char, 128>;
  enum class Reduction : uint8_t { sum, mean, min, max };
  struct Transfer {
    void* data;
    size_t bytes;
    int peer;
    bool send;
  };

  virtual ~Communicator() = default;

  virtual void all_reduce(void* data, size_t count, DType, Reduction) = 0;
  virtual void broadcast(void* data, size_t bytes, int root) = 0;
  virtual void all_gather(void* out, const void* in, size_t bytes_per_rank) = 0;
  virtual void reduce_scatter(void* out, const void* in, size_t count_per_rank, DType,
                              Reduction) = 0;
  // All at once, so that their order cannot deadlock. A first message to a peer waits for that
  // peer, so this only starts: no other operation, and no event, may follow until `is_queued`.
  virtual void start_exchange(const Transfer* transfers, size_t count) = 0;
  virtual bool is_queued() = 0;

  // NCCL's asynchronous error; empty while all is well.
  virtual std::string error() = 0;
  // Ends all queued operations, so that the streams drain. Later calls throw. Any thread may call
  // it at any time.
  virtual void abort() noexcept = 0;
};

class GpuRuntime : public Runtime {
 public:
  virtual std::unique_ptr<GpuEvent> make_event() = 0;
  virtual PinnedMemory pin(size_t bytes) = 0;
  // Between device memory and pinned memory, in any direction. Returns at once.
  virtual void copy_async(Stream stream, void* to, const void* from, size_t bytes) = 0;

  // Records the GPU work that `work` queues from this thread, and runs none of it. Pointers, kernel
  // arguments and uploaded bytes are frozen; reading from the GPU throws.
  virtual std::unique_ptr<GpuGraph> capture(const std::function<void()>& work) = 0;
  virtual bool capturing() const = 0;

  // One rank makes the id, and all connect with it. `check` is called while NCCL keeps the host
  // waiting, now and later, and throws to give up.
  virtual Communicator::Id make_communicator_id() = 0;
  virtual std::unique_ptr<Communicator> connect(const Communicator::Id& id, int rank, int ranks,
                                                std::function<void()> check) = 0;

  // `check` is called after each wait for the GPU, before the host may read a result: after an
  // aborted collective the streams drain, but what they computed is wrong. It applies for as long
  // as it lives.
  virtual void add_result_check(std::weak_ptr<std::function<void()>> check) = 0;
};

// Starts the GPU, or throws the reason why it cannot.
inline GpuRuntime& gpu_runtime() { return static_cast<GpuRuntime&>(cuda_backend().runtime); }

}  // namespace lockstep::kernels
