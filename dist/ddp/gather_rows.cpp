// Forward, each rank sends its rows to all. Backward, each sends every owner the gradient of the
// owner's rows, and owners add what they get in the order of the ranks.
#include "lockstep/dist/gather_rows.h"

#include "lockstep/dist/ddp/gathers.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/nn/recompute.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist {
namespace {

using detail::Gathers;

struct RowsOnOffer {
  int64_t rows = 0;
  std::string row;  // Its dtype and shape.
  uint8_t needs_gradient = 0;
  auto fields() { return std::tie(rows, row, needs_gradient); }
};

// Where each rank's rows begin, and last where they end.
using RowStarts = std::vector<int64_t>;

Tensor rows_of_rank(const Tensor& whole, const RowStarts& starts, int rank) {
  return raw::slice(whole, 0, starts[rank], starts[rank + 1]);
}

// Gradients travel multiplied by their loss's weight, and go on in the units of this rank's pass.
Tensor return_gradient(const Tensor& dy, const RowStarts& starts, const ProcessGroup& group,
                       CallSite site) {
  using kernels::op::Add, kernels::op::Div, kernels::op::Mul;
  Gathers& gathers = Gathers::of_this_thread();
  const float weight = gathers.unseeded_weight();
  const Tensor weighted = weight == 0   ? zeros_like(dy)
                          : weight == 1 ? raw::contiguous(dy)
                                        : raw::binary<Mul>(dy, raw::scalar_like(dy, weight));
  const Tensor own = rows_of_rank(weighted, starts, group.rank());
  std::vector<Message> sends, receives;
  for (int rank = 0; rank < group.world_size(); ++rank) {
    const Tensor theirs = rows_of_rank(weighted, starts, rank);
    if (theirs.numel() > 0) sends.push_back({rank, theirs});
    if (own.numel() > 0) receives.push_back({rank, empty_like(own)});
  }
  group.exchange(sends, receives, site);
  gathers.note_backward();

  if (receives.empty()) return own;
  const Tensor& sum = receives[0].tensor;
  for (size_t rank = 1; rank < receives.size(); ++rank)
    raw::binary_in_place<Add>(sum, receives[rank].tensor);
  if (weight != 0 && weight != 1) raw::binary_in_place<Div>(sum, raw::scalar_like(sum, weight));
  return sum;
}

void require_like_rows(const std::vector<RowsOnOffer>& offers) {
  std::vector<std::vector<std::string>> table;
  bool alike = true;
  for (const RowsOnOffer& offer : offers) {
    table.push_back({offer.row});
    alike = alike && offer.row == offers[0].row;
  }
  LOCKSTEP_REQUIRE(alike,
                   "all_gather_rows: only the first dimension may differ between ranks, but a row "
                   "is:\n{}\nPad the others to one size.",
                   detail::rank_table(table));
}

}  // namespace

Tensor all_gather_rows(const Tensor& x, const ProcessGroup& group, CallSite site) {
  Gathers& gathers = Gathers::of_this_thread();
  LOCKSTEP_REQUIRE(x.dim() > 0, "all_gather_rows: {} has no rows. Give it one with unsqueeze(0)",
                   raw::describe(x));
  LOCKSTEP_REQUIRE(
      !gathers.are_refused,
      "all_gather_rows: every rank must call it once for each batch, but Trainer skips "
      "a rank that has no rows. Set couples_rows in its options");
  LOCKSTEP_REQUIRE(!nn::is_recomputing(),
                   "all_gather_rows: it communicates, so it cannot run within recompute. Gather "
                   "what recompute returns");
  if (group.world_size() == 1) return x;
  // Gradients are f32.
  if (x.dtype() == DType::bf16 && x.requires_grad())
    return all_gather_rows(x.to(DType::f32), group, site);

  Shape shape = x.shape();
  shape.erase(0);
  const bool needs_gradient = autograd::is_recorded({&x, 1});
  const std::vector<RowsOnOffer> offers = detail::gather_values(
      group, RowsOnOffer{x.size(0), to_string(x.dtype()) + to_string(shape), needs_gradient}, site);
  require_like_rows(offers);
  RowStarts starts{0};
  bool any_needs_gradient = false;
  for (const RowsOnOffer& offer : offers) {
    starts.push_back(starts.back() + offer.rows);
    any_needs_gradient = any_needs_gradient || offer.needs_gradient != 0;
  }

  shape = x.shape();
  shape[0] = starts.back();
  const Tensor whole = empty(shape, x.dtype(), x.device()), own = raw::contiguous(raw::alias(x));
  std::vector<Message> sends, receives;
  for (int rank = 0; rank < group.world_size(); ++rank) {
    const Tensor theirs = rows_of_rank(whole, starts, rank);
    if (own.numel() > 0) sends.push_back({rank, own});
    if (theirs.numel() > 0) receives.push_back({rank, theirs});
  }
  group.exchange(sends, receives, site);
  if (!any_needs_gradient || !is_grad_enabled()) return whole;

  // A rank whose own rows need no gradient still owes the others theirs.
  const Tensor input = needs_gradient ? x : raw::alias(x).requires_grad_();
  Tensor gathered = autograd::record("all_gather_rows", whole, {input},
                                     [=](const Tensor& dy, autograd::Gradients& dx) {
                                       dx.add(0, return_gradient(dy, starts, group, site));
                                     });
  gathers.add(gathered);
  return gathered;
}

}  // namespace lockstep::dist
