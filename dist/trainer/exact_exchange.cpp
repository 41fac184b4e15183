#include "lockstep/dist/trainer/exact_exchange.h"

#include "lockstep/kernels/detail/activity.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist::detail {
namespace {

// A bucket is added up when so many later ones have begun, and not as soon as it has arrived: all
// ranks must make their calls in one order.
constexpr size_t kBucketsInFlight = 2;

}  // namespace

ExactExchange::ExactExchange(const ProcessGroup& group, nn::Shard shard, int64_t global_rows)
    : group_(group), leaves_(SumTree::leaves_in(global_rows, shard.micro_batch)) {
  for (shard.index = 0; shard.index < shard.count; ++shard.index) {
    const auto [first, rows] = shard.share_of(global_rows);
    SumTree tree(leaves_);
    for (int64_t row = first; row < first + rows; row += shard.micro_batch)
      tree.push({row / shard.micro_batch, row / shard.micro_batch + 1}, [](size_t) {});
    for (const SumTree::Subtree& subtree : tree.subtrees())
      subtrees_.emplace_back(shard.index, subtree);
  }
}

ExactExchange::~ExactExchange() {
  try {
    for (const Bucket& bucket : buckets_) bucket.work.wait();
  } catch (const std::exception&) {
    // The group has failed, and says so again at its next call.
  }
}

void ExactExchange::begin(std::span<const Tensor> subtrees) {
  const int rank = group_.rank(), ranks = group_.world_size();
  const int64_t length = subtrees[0].numel() / ranks;
  const auto slice = [&](size_t i, int owner) {
    return raw::slice(subtrees[i], 0, owner * length, (owner + 1) * length);
  };
  Bucket& bucket = buckets_.emplace_back(Bucket{subtrees[0], slice(0, rank)});
  std::vector<Message> sends, receives;
  size_t own = 0;
  for (const auto& [holder, subtree] : subtrees_) {
    if (holder != rank) {
      bucket.terms.push_back(empty({length}, DType::f32, group_.device()));
      receives.push_back({holder, bucket.terms.back()});
      continue;
    }
    bucket.terms.push_back(slice(own, rank));
    for (int owner = 0; owner < ranks; ++owner) {
      if (owner != rank) sends.push_back({owner, slice(own, owner)});
    }
    ++own;
  }
  bucket.work = group_.exchange_async(sends, receives);
  if (buckets_.size() > added_ + kBucketsInFlight) add_up_next();
}

void ExactExchange::add_up_next() {
  const activity::PhaseScope phase(activity::Phase::waiting);
  Bucket& bucket = buckets_[added_++];
  bucket.work.wait();
  SumTree tree(leaves_);
  std::vector<Tensor> sums;
  for (size_t term = 0; term < subtrees_.size(); ++term) {
    sums.push_back(std::move(bucket.terms[term]));
    tree.push(subtrees_[term].second, [&](size_t i) {
      const activity::Span span(
          {.kind = activity::Event::Kind::combine, .name = "add", .additions = sums[i].numel()});
      // Addition commutes, so the sum can gather where it has to end.
      if (sums[i + 1].raw_data() == bucket.own.raw_data()) std::swap(sums[i], sums[i + 1]);
      raw::binary_in_place<kernels::op::Add>(sums[i], sums[i + 1]);
      sums.pop_back();
    });
  }
  if (sums.front().raw_data() != bucket.own.raw_data()) raw::copy(bucket.own, sums.front());
  bucket.work = group_.all_gather_async(bucket.whole, bucket.own);
}

void ExactExchange::finish() {
  while (added_ < buckets_.size()) add_up_next();
  const activity::PhaseScope phase(activity::Phase::waiting);
  for (; !buckets_.empty(); buckets_.pop_front()) buckets_.front().work.wait();
}

}  // namespace lockstep::dist::detail
