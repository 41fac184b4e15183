#include <cmath>
#include <cstring>

#include "lockstep/kernels/detail/check.h"
#include "tests/dist/rank/scenarios.h"

namespace lockstep::test {
namespace {

using dist::Message;
using dist::ProcessGroup;
using dist::ReduceOp;
using dist::Work;

// Small enough for sums over 8 ranks to be exact in every dtype.
float small_value(int rank, int64_t index) {
  return float((index * 7 + rank * 5 + index / 23) % 23);
}

template <class Function>
Tensor tensor_of(int64_t count, DType dtype, Function value_at) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = value_at(i);
  return tensor(values).to(dtype);
}

Tensor data_of_rank(int rank, int64_t count, DType dtype) {
  return tensor_of(count, dtype, [&](int64_t i) { return small_value(rank, i); });
}

Tensor reduced_over_ranks(int ranks, int64_t count, DType dtype, ReduceOp op) {
  return tensor_of(count, dtype, [&](int64_t i) {
    float result = small_value(0, i);
    for (int rank = 1; rank < ranks; ++rank) {
      const float value = small_value(rank, i);
      result = op == ReduceOp::min   ? std::min(result, value)
               : op == ReduceOp::max ? std::max(result, value)
                                     : result + value;
    }
    return op == ReduceOp::mean ? result / float(ranks) : result;
  });
}

void require_equal(const char* what, const Tensor& found, const Tensor& expected) {
  LOCKSTEP_REQUIRE(
      found.numel() == 0 || std::memcmp(found.raw_data(), expected.raw_data(), found.nbytes()) == 0,
      "{} of {} is wrong: {} in place of {}", what, to_string(found.dtype()), to_string(found),
      to_string(expected));
}

void check_reductions(const ProcessGroup& group, int64_t count, DType dtype, ReduceOp op) {
  const int rank = group.rank(), ranks = group.world_size();
  const int root = static_cast<int>((count + static_cast<int>(op)) % ranks);
  const Tensor own = data_of_rank(rank, count * ranks, dtype);
  const Tensor expected = reduced_over_ranks(ranks, count * ranks, dtype, op);
  const auto own_slice = [&](const Tensor& t) {
    return t.slice(0, rank * count, (rank + 1) * count);
  };

  const Tensor all = own.clone(), rooted = own.clone(), input = own.clone(), in_place = own.clone();
  const Tensor part = empty({count}, dtype);
  group.all_reduce(all, op);
  const Work first = group.reduce_async(rooted, root, op);
  const Work second = group.reduce_scatter_async(part, input, op);
  group.reduce_scatter(own_slice(in_place), in_place, op);
  LOCKSTEP_REQUIRE(first.test() && second.test(), "a call overtook those queued before it");

  require_equal("all_reduce", all, expected);
  require_equal("reduce", rooted, rank == root ? expected : own);
  require_equal("reduce_scatter", part, own_slice(expected));
  require_equal("reduce_scatter's input", input, own);
  require_equal("reduce_scatter in place", own_slice(in_place), own_slice(expected));
}

void check_copies(const ProcessGroup& group, int64_t count, DType dtype) {
  const int rank = group.rank(), ranks = group.world_size();
  const Tensor own = data_of_rank(rank, count, dtype);
  for (int root : {0, ranks - 1}) {
    const Tensor data = own.clone();
    root == 0 ? group.broadcast(data) : group.broadcast_async(data, root).wait();
    require_equal("broadcast", data, data_of_rank(root, count, dtype));
  }
  const Tensor gathered = zeros({ranks, count}, dtype), in_place = zeros({ranks, count}, dtype);
  in_place[rank].copy_(own);
  group.all_gather(gathered, own);
  const Work work = group.all_gather_async(in_place, in_place[rank]);
  while (!work.test()) group.progress();
  for (int other = 0; other < ranks; ++other) {
    require_equal("all_gather", gathered[other], data_of_rank(other, count, dtype));
  }
  require_equal("all_gather in place", in_place, gathered);
}

void check_special_values(const ProcessGroup& group) {
  const bool is_last = group.rank() == group.world_size() - 1;
  for (ReduceOp op : {ReduceOp::min, ReduceOp::max, ReduceOp::sum}) {
    const Tensor data = tensor({is_last ? NAN : 1.f, group.rank() == 0 ? NAN : 1.f});
    group.all_reduce(data, op);
    for (float value : data.to_vector()) LOCKSTEP_REQUIRE(std::isnan(value), "a NaN was lost");
  }
  const int64_t beyond_double = (int64_t{1} << 59) + 1;
  const Tensor wide = tensor<int64_t>({beyond_double});
  group.all_reduce(wide);
  LOCKSTEP_REQUIRE(wide.item<int64_t>() == beyond_double * group.world_size(), "i64 lost bits");
}

void check_texts(const ProcessGroup& group) {
  for (int scale : {0, 3, 1000}) {
    const auto text_of = [&](int rank) { return std::string(scale * rank, char('a' + rank)); };
    const auto texts = group.all_gather_text(text_of(group.rank()));
    for (int rank = 0; rank < group.world_size(); ++rank) {
      LOCKSTEP_REQUIRE(texts.at(rank) == text_of(rank), "the text of rank {} is wrong", rank);
    }
  }
}

}  // namespace

void check_every_collective(const ProcessGroup& group) {
  for (DType dtype : {DType::f32, DType::bf16, DType::i64, DType::i32, DType::u8}) {
    for (int64_t count : {0, 1, 131}) {
      for (ReduceOp op : {ReduceOp::sum, ReduceOp::mean, ReduceOp::min, ReduceOp::max}) {
        check_reductions(group, count, dtype, op);
      }
      check_copies(group, count, dtype);
    }
  }
  check_reductions(group, 150'001, DType::f32, ReduceOp::mean);
  check_copies(group, 1'200'001, DType::u8);
  check_special_values(group);
  check_texts(group);
  group.barrier_async();  // Its handle is dropped, yet it runs.
  group.barrier();
}

void check_messages(const ProcessGroup& group) {
  const int rank = group.rank(), ranks = group.world_size();
  // All to all, with uneven and empty pieces, and one for oneself.
  const auto piece = [](int from, int to) {
    return data_of_rank(from * 8 + to, (from + 2 * to) % 3 * 70'001,
                        to % 2 ? DType::u8 : DType::f32);
  };
  std::vector<Message> sends, receives;
  for (int peer = 0; peer < ranks; ++peer) {
    sends.push_back({peer, piece(rank, peer)});
    receives.push_back({peer, zeros_like(piece(peer, rank))});
  }
  group.exchange(sends, receives);
  for (const auto& [peer, data] : receives) require_equal("exchange", data, piece(peer, rank));
  if (ranks == 1) return;

  // Every rank first sends more than any buffer holds, twice: the messages must run together.
  const int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
  const Tensor large = zeros({2, 2'000'003});
  const Work works[] = {group.send_async(full({large.size(1)}, rank), next),
                        group.send_async(full({large.size(1)}, -rank), next),
                        group.recv_async(large[0], previous), group.recv_async(large[1], previous)};
  for (const Work& work : works) work.wait();
  require_equal("the first message", large[0], full({large.size(1)}, previous));
  require_equal("the second message", large[1], full({large.size(1)}, -previous));

  const Tensor baton = zeros({1}, DType::i32);
  if (rank != 0) group.recv(baton, previous);
  group.send(baton.add_(ones({1}, DType::i32)), next);
  if (rank == 0) group.recv(baton, previous);
  LOCKSTEP_REQUIRE(baton.item<int>() == (rank == 0 ? ranks : rank + 1), "the baton was dropped");
}

uint64_t check_all_reduce(const ProcessGroup& group, int64_t count) {
  // A prime period, so that a chunk in the wrong place shows.
  const int64_t period = std::min<int64_t>(10'007, count);
  const auto value = [](int rank, int64_t i) {
    return std::sin(float(i * 64 + rank)) * float(1 + rank % 5);
  };
  std::vector<float> own(period), expected(period);
  for (int64_t i = 0; i < period; ++i) {
    own[i] = value(group.rank(), i);
    for (int rank = 0; rank < group.world_size(); ++rank) expected[i] += value(rank, i);
  }
  // One element on either side must stay as it is, and shifts the data off its alignment.
  const Tensor padded = full({count + 2}, 7);
  float* data = padded.data<float>() + 1;
  for (int64_t at = 0; at < count; at += period) {
    std::memcpy(data + at, own.data(), sizeof(float) * std::min(period, count - at));
  }
  group.all_reduce(padded.slice(0, 1, count + 1));

  LOCKSTEP_REQUIRE(data[-1] == 7 && data[count] == 7, "all_reduce wrote outside its tensor");
  uint64_t hash = 0;
  for (int64_t i = 0, phase = 0; i < count; ++i, phase = phase + 1 == period ? 0 : phase + 1) {
    LOCKSTEP_REQUIRE(std::abs(data[i] - expected[phase]) < 1e-4, "element {} of {} is {}, not {}",
                     i, count, data[i], expected[phase]);
    uint32_t bits = 0;
    std::memcpy(&bits, data + i, sizeof bits);
    hash = hash * 1'000'003 + bits;
  }
  return hash;
}

}  // namespace lockstep::test
