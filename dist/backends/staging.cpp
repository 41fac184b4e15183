// GPU tensors over our own transports: down into pinned memory, through the same algorithms as CPU
// tensors, and up again. The copies run on the communication stream, beside backward.
#include <array>
#include <bit>

#include "lockstep/dist/backends/backends.h"
#include "lockstep/dist/backends/stream_operation.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist::detail {
namespace {

// By the logarithm of their size.
using SparePinned = std::array<Spares<kernels::PinnedMemory>, 64>;

class StagedOperation final : public StreamOperation {
 public:
  StagedOperation(Call& call, std::shared_ptr<SpareEvents> events,
                  std::shared_ptr<SparePinned> pinned)
      : StreamOperation(std::move(events)), pinned_(std::move(pinned)) {
    mark_produced();
    wait_for_inputs();
    const bool in_place = call.input.defined() && call.input.is_same(call.output);
    if (call.input.defined()) stage(call.input, true, in_place);
    if (in_place) {
      call.output = call.input;
    } else if (call.output.defined()) {
      stage(call.output, false, true);
    }
    for (Message& message : call.sends) stage(message.tensor, true, false);
    for (Message& message : call.receives) stage(message.tensor, false, true);
    // This also follows any earlier copy out of the buffers that were taken again.
    mark_done();
  }

  ~StagedOperation() override {
    join_at_last();
    for (Staged& staged : staged_) (*pinned_)[staged.size_class].give(std::move(staged.host));
  }

  bool ready() override { return is_done(); }

  void launch() override {
    for (const Staged& staged : staged_) {
      if (!staged.comes_back) continue;
      runtime_.copy_async(kernels::Stream::communication, staged.device.raw_data(),
                          staged.host.get(), staged.device.nbytes());
    }
    mark_done();
  }

 private:
  struct Staged {
    Tensor device;
    kernels::PinnedMemory host;
    int size_class;
    bool comes_back;
  };

  void stage(Tensor& tensor, bool goes_down, bool comes_back) {
    const int size_class = std::bit_width(std::max<size_t>(tensor.nbytes(), 4096) - 1);
    kernels::PinnedMemory host = (*pinned_)[size_class].take();
    if (!host) host = runtime_.pin(size_t{1} << size_class);
    if (goes_down) {
      runtime_.copy_async(kernels::Stream::communication, host.get(), tensor.raw_data(),
                          tensor.nbytes());
    }
    staged_.push_back({tensor, host, size_class, comes_back});
    tensor = from_blob(host.get(), tensor.shape(), tensor.dtype(), Device::cpu, host);
  }

  kernels::GpuRuntime& runtime_ = kernels::gpu_runtime();
  std::shared_ptr<SparePinned> pinned_;
  std::vector<Staged> staged_;
};

class StagedBackend final : public DataBackend {
 public:
  const char* name() const override { return "staged"; }
  bool staged() const override { return true; }

  std::unique_ptr<Operation> begin(Call& call) override {
    LOCKSTEP_REQUIRE(!kernels::gpu_runtime().capturing(),
                     "a CUDA graph cannot hold a collective that goes through the host: use NCCL, "
                     "with a GPU for each rank, or train without the graph");
    return std::make_unique<StagedOperation>(call, events_, pinned_);
  }

 private:
  std::shared_ptr<SpareEvents> events_ = std::make_shared<SpareEvents>();
  std::shared_ptr<SparePinned> pinned_ = std::make_shared<SparePinned>();
};

class LoneGpuBackend final : public DataBackend {
  struct Finished final : Operation {
    void launch() override {}
  };

 public:
  const char* name() const override { return "local"; }
  bool allows_thread() const override { return false; }

  std::unique_ptr<Operation> begin(Call& call) override {
    if (call.input.defined() && call.input.raw_data() != call.output.raw_data()) {
      raw::copy(call.output, raw::reshape(call.input, call.output.shape()));
    }
    return std::make_unique<Finished>();
  }
};

}  // namespace

std::unique_ptr<DataBackend> make_staged_backend() { return std::make_unique<StagedBackend>(); }
std::unique_ptr<DataBackend> make_lone_gpu_backend() { return std::make_unique<LoneGpuBackend>(); }

}  // namespace lockstep::dist::detail
