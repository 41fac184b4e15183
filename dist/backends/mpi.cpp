// Hands host tensors to MPI's non-blocking calls, which the queue polls: a wait inside MPI could
// not be ended when the job fails.
#include <climits>
#include <cstring>

#include "lockstep/dist/backends/backends.h"
#include "lockstep/dist/backends/mpi_library.h"
#include "lockstep/dist/collectives/combine.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

MPI_Datatype mpi_type_of(DType dtype) {
  const MPI_Datatype types[] = {MPI_FLOAT, MPI_UINT16_T, MPI_INT64_T, MPI_INT32_T, MPI_UINT8_T};
  return types[static_cast<int>(dtype)];
}

// MPI has no bf16, leaves NaN's fate in min and max open, and may saturate sums of bytes. In those
// cases it calls our own arithmetic.
template <ReduceOp kOp>
void combine_for_mpi(void* left, void* right, int* count, MPI_Datatype* type) {
  auto dtype = DType::f32;
  while (mpi_type_of(dtype) != *type) dtype = static_cast<DType>(static_cast<int>(dtype) + 1);
  auto* result = static_cast<std::byte*>(right);
  combine(kOp, dtype, *count, result, static_cast<const std::byte*>(left), result);
}

template <ReduceOp kOp>
MPI_Op own_mpi_op() {
  static const MPI_Op op = [] {
    MPI_Op created;
    LOCKSTEP_MPI(MPI_Op_create, &combine_for_mpi<kOp>, /*commutes=*/1, &created);
    return created;
  }();
  return op;
}

MPI_Op mpi_op_of(const Signature& signature) {
  if (signature.reduction == ReduceOp::min) return own_mpi_op<ReduceOp::min>();
  if (signature.reduction == ReduceOp::max) return own_mpi_op<ReduceOp::max>();
  return size_of(signature.dtype) >= 4 ? MPI_SUM : own_mpi_op<ReduceOp::sum>();
}

int mpi_count_of(const Tensor& tensor) {
  LOCKSTEP_REQUIRE(
      tensor.numel() <= INT_MAX,
      "the mpi back end moves at most {} elements at once, but the tensor has {}. Send "
      "it in slices",
      INT_MAX, tensor.numel());
  return static_cast<int>(tensor.numel());
}

class MpiOperation final : public Operation {
 public:
  MpiOperation(const Call& call, MPI_Comm comm, int rank, int world_size)
      : call_(call), comm_(comm), rank_(rank), world_size_(world_size) {
    if (call.output.defined()) mpi_count_of(call.input), mpi_count_of(call.output);
    for (const Message& message : call.sends) mpi_count_of(message.tensor);
    for (const Message& message : call.receives) mpi_count_of(message.tensor);
  }

  void launch() override {
    for (const auto& [peer, tensor] : call_.receives) {
      LOCKSTEP_MPI(MPI_Irecv, tensor.raw_data(), mpi_count_of(tensor), mpi_type_of(tensor.dtype()),
                   peer, 0, comm_, &requests_.emplace_back());
    }
    for (const auto& [peer, tensor] : call_.sends) {
      LOCKSTEP_MPI(MPI_Isend, tensor.raw_data(), mpi_count_of(tensor), mpi_type_of(tensor.dtype()),
                   peer, 0, comm_, &requests_.emplace_back());
    }
    if (call_.signature.op != Op::exchange && call_.signature.count > 0) launch_collective();
  }

  bool finished() override {
    int done = 0;
    LOCKSTEP_MPI(MPI_Testall, static_cast<int>(requests_.size()), requests_.data(), &done,
                 MPI_STATUSES_IGNORE);
    if (done) complete_result();
    return done != 0;
  }

 private:
  void launch_collective() {
    const auto [sequence, elements, root, op, dtype, reduction, device] = call_.signature;
    const auto count = static_cast<int>(elements);
    const MPI_Datatype type = mpi_type_of(dtype);
    const MPI_Op combiner = mpi_op_of(call_.signature);
    void *input = call_.input.raw_data(), *output = call_.output.raw_data();
    MPI_Request* request = &requests_.emplace_back();
    if (op == Op::all_reduce) {
      LOCKSTEP_MPI(MPI_Iallreduce, MPI_IN_PLACE, output, count, type, combiner, comm_, request);
    } else if (op == Op::broadcast) {
      LOCKSTEP_MPI(MPI_Ibcast, output, count, type, root, comm_, request);
    } else if (op == Op::reduce) {
      LOCKSTEP_MPI(MPI_Ireduce, root == rank_ ? MPI_IN_PLACE : input,
                   root == rank_ ? output : nullptr, count, type, combiner, root, comm_, request);
    } else if (op == Op::all_gather) {
      const size_t bytes = call_.input.nbytes();
      std::memmove(static_cast<std::byte*>(output) + rank_ * bytes, input, bytes);
      LOCKSTEP_MPI(MPI_Iallgather, MPI_IN_PLACE, 0, type, output, count, type, comm_, request);
    } else {
      // The part may lie within the whole, which MPI forbids.
      scattered_.resize(call_.output.nbytes());
      LOCKSTEP_MPI(MPI_Ireduce_scatter_block, input, scattered_.data(), count, type, combiner,
                   comm_, request);
    }
  }

  void complete_result() {
    const Signature& signature = call_.signature;
    if (!call_.output.defined() || (signature.op == Op::reduce && signature.root != rank_)) return;
    auto* output = static_cast<std::byte*>(call_.output.raw_data());
    std::copy(scattered_.begin(), scattered_.end(), output);
    if (signature.reduction == ReduceOp::mean) {
      divide(signature.dtype, signature.count, output, world_size_);
    }
  }

  const Call& call_;
  MPI_Comm comm_;
  int rank_, world_size_;
  std::vector<MPI_Request> requests_;
  std::vector<std::byte> scattered_;
};

class MpiBackend final : public DataBackend {
 public:
  // A communicator of our own keeps our messages apart from the program's. MPI_Finalize frees it.
  explicit MpiBackend(const Settings& settings)
      : rank_(settings.rank), world_size_(settings.world_size) {
    LOCKSTEP_MPI(MPI_Comm_dup, MPI_COMM_WORLD, &comm_);
    LOCKSTEP_MPI(MPI_Comm_set_errhandler, comm_, MPI_ERRORS_RETURN);
  }

  const char* name() const override { return "mpi"; }
  bool allows_thread() const override { return mpi_thread_level() >= MPI_THREAD_SERIALIZED; }
  std::unique_ptr<Operation> begin(Call& call) override {
    return std::make_unique<MpiOperation>(call, comm_, rank_, world_size_);
  }

 private:
  int rank_, world_size_;
  MPI_Comm comm_;
};

}  // namespace

std::unique_ptr<DataBackend> make_mpi_backend(const Settings& settings) {
  return std::make_unique<MpiBackend>(settings);
}

}  // namespace lockstep::dist::detail
