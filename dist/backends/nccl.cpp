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

// Not an Error, so that it passes through whatever catches those.
struct NcclRefusal {
  std::string cause;
};

// NCCL may fail on one rank while the others wait for that rank, so all compare notes as they go.
struct ConnectionNote {
  uint8_t is_through = 0;
  std::string problem, id;
  auto fields() { return std::tie(is_through, problem, id); }
};

// Rank 0's id, and whether all are through.
ConnectionNote compare_notes(const SetupContext& context, const ConnectionNote& own) {
  std::vector<ConnectionNote> notes = gather_values(context, own);
  for (size_t rank = 0; rank < notes.size(); ++rank) {
    if (!notes[rank].problem.empty())
      throw NcclRefusal{
          fmt::format("NCCL does not connect: on rank {}, {}", rank, notes[rank].problem)};
    notes[0].is_through &= notes[rank].is_through;
  }
  return notes[0];
}

class NcclBackend final : public DataBackend {
 public:
  explicit NcclBackend(const SetupContext& context)
      : rank(context.info.settings.rank),
        ranks(context.info.settings.world_size),
        wait_limit_(context.info.settings.wait_limit) {
    Deadline deadline(context.info.settings.rendezvous_timeout);
    *job_check_ = [&] {
      compare_notes(context, {});
      LOCKSTEP_REQUIRE(!deadline.has_run_out(),
                       "it took more than {:g} s. NCCL_DEBUG=WARN tells more", deadline.limit());
    };
    try {
      Communicator::Id id = rank == 0 ? runtime_.make_communicator_id() : Communicator::Id();
      compare_notes(context, {.id = {id.begin(), id.end()}}).id.copy(id.data(), id.size());
      communicator = runtime_.connect(id, rank, ranks, [this] { (*job_check_)(); });
      // NCCL opens its links at their first use. Queued work may still read the probe's memory.
      last_done_->record(kernels::Stream::compute);
      last_done_->hold(kernels::Stream::communication);
      communicator->all_reduce(probe.raw_data(), 1, DType::f32, Communicator::Reduction::sum);
    } catch (const Error& error) {
      compare_notes(context, {.problem = error.what()});
    }
    while (!compare_notes(context, {.is_through = 1}).is_through) continue;
    *job_check_ = context.check;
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
    LOCKSTEP_REQUIRE(runtime_.capturing() || last_done_->reached() || has_launched_,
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
    has_launched_ = true;
    last_done_->record(kernels::Stream::communication);
  }

  void note_waited(const Operation* operation) {
    open_exchange_.compare_exchange_strong(operation, nullptr);
  }

  const int rank, ranks;
  const Tensor probe = empty({1}, DType::f32, Device::cuda);  // Outlives the communicator.
  std::unique_ptr<Communicator> communicator;

 private:
  kernels::GpuRuntime& runtime_ = kernels::gpu_runtime();
  double wait_limit_;
  std::shared_ptr<std::function<void()>> job_check_ = std::make_shared<std::function<void()>>();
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
    needs_finishing_ = keeps_result();
    return true;
  }

  void join() override {
    backend_.note_waited(this);
    take_result();
  }

 private:
  void take_result() override {
    StreamOperation::take_result();
    if (!std::exchange(needs_finishing_, false)) return;
    if (gathered_.defined()) write_extremes();
    if (divides())
      raw::binary_in_place<kernels::op::Div>(call_.output,
                                             raw::scalar_like(call_.output, backend_.ranks));
  }

  // NCCL's mean multiplies the inputs by a rounded 1 / n. Ours divides the sum.
  bool divides() const {
    return call_.signature.reduction == ReduceOp::mean && is_floating(call_.signature.dtype);
  }

  bool keeps_result() const {
    return call_.signature.op != Op::reduce || call_.signature.root == backend_.rank;
  }

  void enqueue(Communicator& nccl) const {
    const Signature& signature = call_.signature;
    const Tensor &input = call_.input, &output = discarded_.defined() ? discarded_ : call_.output;
    const auto reduction =
        static_cast<Communicator::Reduction>(divides() ? ReduceOp::sum : signature.reduction);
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
  bool needs_finishing_ = false;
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

std::unique_ptr<DataBackend> make_nccl_backend(const SetupContext& context, std::string& obstacle) {
  try {
    return std::make_unique<NcclBackend>(context);
  } catch (const NcclRefusal& refusal) {
    obstacle = refusal.cause;
    return nullptr;
  }
}

}  // namespace lockstep::dist::detail
