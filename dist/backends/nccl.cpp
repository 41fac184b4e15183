// Collectives through NCCL. It has no timeout and does not notice a dead rank, so our monitor keeps
// watch: when the job fails it aborts the communicator, which releases whoever waits for the GPU.
#include <atomic>
#include <thread>
#include <utility>

#include "lockstep/dist/backends/backends.h"
#include "lockstep/dist/backends/stream_operation.h"
#include "lockstep/dist/os/clock.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist::detail {
namespace {

using kernels::Communicator;

Communicator::Id share_nccl_id(const SetupContext& context) {
  Communicator::Id id{};
  if (context.info.settings.rank == 0) id = kernels::gpu_runtime().make_communicator_id();
  gather_values(context, std::string(id.begin(), id.end())).front().copy(id.data(), id.size());
  return id;
}

class NcclBackend final : public DataBackend {
 public:
  explicit NcclBackend(const SetupContext& context)
      : rank(context.info.settings.rank),
        ranks(context.info.settings.world_size),
        wait_limit_(context.info.settings.wait_limit),
        job_check_(std::make_shared<std::function<void()>>(context.check)) {
    const Communicator::Id id = share_nccl_id(context);
    Deadline deadline(context.info.settings.rendezvous_timeout);
    communicator = runtime_.connect(id, rank, ranks, [this, deadline]() mutable {
      (*job_check_)();
      LOCKSTEP_REQUIRE(communicator || !deadline.has_run_out(),
                       "NCCL did not connect the ranks within {} s. NCCL_DEBUG=WARN tells more; "
                       "--backend tcp does without NCCL",
                       deadline.limit());
    });
    runtime_.add_result_check(job_check_);
  }

  ~NcclBackend() override {
    if (aborter_.joinable()) aborter_.join();
  }

  const char* name() const override { return "nccl"; }
  bool allows_thread() const override { return false; }  // The GPU does the moving.
  std::unique_ptr<Operation> begin(Call& call) override;

  void check() override {
    const std::string error = communicator->error();
    LOCKSTEP_REQUIRE(error.empty(), "NCCL failed: {}", error);
    const double now = clock_.now();
    if (has_launched_.exchange(false) || wait_limit_ == 0) last_launch_ = now;
    if (now - last_launch_ <= wait_limit_) return;
    LOCKSTEP_REQUIRE(runtime_.capturing() || last_done_->reached(),
                     "an NCCL collective has not finished after {} s, though every rank is alive "
                     "and has started it. NCCL_DEBUG=WARN tells more",
                     wait_limit_);
  }

  // Aborting lasts until recorded graphs are gone, and the monitor cannot wait that long.
  void abort() noexcept override {
    aborter_ = std::thread([this] { communicator->abort(); });
  }

  void note_launch() {
    if (runtime_.capturing()) return;
    last_done_->record(kernels::Stream::communication);
    has_launched_ = true;
  }

  void note_waited(const Operation* operation) {
    open_exchange_.compare_exchange_strong(operation, nullptr);
  }

  const int rank, ranks;
  std::unique_ptr<Communicator> communicator;

 private:
  kernels::GpuRuntime& runtime_ = kernels::gpu_runtime();
  double wait_limit_;
  std::shared_ptr<std::function<void()>> job_check_;
  std::shared_ptr<SpareEvents> events_ = std::make_shared<SpareEvents>();
  std::unique_ptr<kernels::GpuEvent> last_done_ = runtime_.make_event();
  std::atomic<bool> has_launched_{false};
  AwakeClock clock_;  // The monitor's thread alone reads these two.
  double last_launch_ = 0;
  std::atomic<const Operation*> open_exchange_{nullptr};  // Never followed: it may be gone.
  std::thread aborter_;
};

class NcclOperation final : public StreamOperation {
 public:
  NcclOperation(NcclBackend& backend, const Call& call, std::shared_ptr<SpareEvents> events)
      : StreamOperation(std::move(events)), backend_(backend), call_(call) {
    const Signature& signature = call.signature;
    // NCCL's min and max drop NaN, which ours pass on: gather all inputs, and compare them here.
    if (is_floating(signature.dtype) &&
        (signature.reduction == ReduceOp::min || signature.reduction == ReduceOp::max)) {
      gathered_ = empty({backend.ranks, call.input.numel()}, signature.dtype, Device::cuda);
    } else if (!keeps_result()) {
      discarded_ = raw::clone(call.input);
    }
    mark_produced();
  }

  ~NcclOperation() override { join_at_last(); }

  void launch() override {
    wait_for_inputs();
    enqueue(*backend_.communicator);
  }

  bool finished() override {
    if (call_.signature.op == Op::exchange && !backend_.communicator->is_queued()) return false;
    mark_done();
    backend_.note_launch();
    has_gathered_ = gathered_.defined();
    return true;
  }

  void join() override {
    backend_.note_waited(this);
    take_result();
  }

 private:
  void take_result() override {
    StreamOperation::take_result();
    if (std::exchange(has_gathered_, false) && keeps_result()) write_extremes();
  }

  bool keeps_result() const {
    return call_.signature.op != Op::reduce || call_.signature.root == backend_.rank;
  }

  void enqueue(Communicator& nccl) const {
    const Signature& signature = call_.signature;
    const Tensor &input = call_.input, &output = discarded_.defined() ? discarded_ : call_.output;
    const auto reduction = static_cast<Communicator::Reduction>(signature.reduction);
    if (signature.op == Op::exchange) return exchange(nccl);
    if (!input.defined() || input.numel() == 0) return;
    if (gathered_.defined()) {
      nccl.all_gather(gathered_.raw_data(), input.raw_data(), input.nbytes());
    } else if (signature.op == Op::broadcast) {
      nccl.broadcast(output.raw_data(), output.nbytes(), signature.root);
    } else if (signature.op == Op::all_gather) {
      nccl.all_gather(output.raw_data(), input.raw_data(), input.nbytes());
    } else if (signature.op == Op::reduce_scatter) {
      nccl.reduce_scatter(output.raw_data(), input.raw_data(), output.numel(), signature.dtype,
                          reduction);
    } else {
      nccl.all_reduce(output.raw_data(), output.numel(), signature.dtype, reduction);
    }
  }

  void exchange(Communicator& nccl) const {
    std::vector<Communicator::Transfer> transfers;
    for (const bool send : {true, false}) {
      for (const auto& [peer, tensor] : send ? call_.sends : call_.receives) {
        if (tensor.numel() > 0)
          transfers.push_back({tensor.raw_data(), tensor.nbytes(), peer, send});
      }
    }
    if (!transfers.empty()) nccl.start_exchange(transfers.data(), transfers.size());
  }

  void write_extremes() const {
    using kernels::ReduceOps;
    const Tensor& output = call_.output;
    const int64_t first =
        call_.signature.op == Op::reduce_scatter ? backend_.rank * output.numel() : 0;
    const Tensor extremes =
        raw::reduce(call_.signature.reduction == ReduceOp::min ? ReduceOps::id<kernels::op::Min>
                                                               : ReduceOps::id<kernels::op::Max>,
                    raw::slice(gathered_, 1, first, first + output.numel()), 0, 0);
    raw::copy(output, raw::reshape(extremes, output.shape()));
  }

  NcclBackend& backend_;
  const Call& call_;
  Tensor gathered_;
  Tensor discarded_;  // What a rank other than a reduction's root adds into.
  bool has_gathered_ = false;
};

static_assert(static_cast<int>(ReduceOp::mean) == static_cast<int>(Communicator::Reduction::mean) &&
              static_cast<int>(ReduceOp::max) == static_cast<int>(Communicator::Reduction::max));

// Our transports run adjacent messages together. NCCL runs one call after the other, and two ranks
// that each queued a send before a recv would wait for each other for ever.
std::unique_ptr<Operation> NcclBackend::begin(Call& call) {
  const bool is_exchange = call.signature.op == Op::exchange;
  if (is_exchange && open_exchange_ != nullptr) {
    fail<InputError>(
        "NCCL cannot run separate messages of GPU tensors together, and an earlier one has not "
        "been waited for: call its wait() first, or give all messages to one exchange_async");
  }
  auto operation = std::make_unique<NcclOperation>(*this, call, events_);
  open_exchange_ = is_exchange ? operation.get() : nullptr;
  return operation;
}

}  // namespace

std::unique_ptr<DataBackend> make_nccl_backend(const SetupContext& context) {
  return std::make_unique<NcclBackend>(context);
}

}  // namespace lockstep::dist::detail
