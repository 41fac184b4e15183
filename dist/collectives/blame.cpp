// Turns whatever goes wrong in the queue into the job's failure, naming the rank at fault.
#include <fmt/format.h>

#include "lockstep/dist/collectives/queue.h"

namespace lockstep::dist::detail {
namespace {

// How long a rank whose link has ended waits to hear the cause before it blames the link.
constexpr double kCauseSeconds = 1.5;

Failure desertion(const Goodbye& goodbye, int rank, const Status& status) {
  const std::string when =
      goodbye.finished > 0 ? "after " + name_collective(goodbye.finished) : "before any collective";
  return {
      fmt::format("rank {} left the job {}{}, but rank {} waits for it in {}. {}", goodbye.rank,
                  when, goodbye.by_exception ? ", by an exception" : "", rank, current_call(status),
                  goodbye.by_exception
                      ? "Its own output gives the error."
                      : "Every rank must call the same collectives in the same order."),
      goodbye.rank};
}

Failure cause_of(const LinkLost& lost, int rank, GroupState& state) {
  state.await_news_of(lost.peer, kCauseSeconds);
  const Status status = state.status(0);
  auto deserter = status.sequence != 0 ? state.deserter_from(status.sequence) : std::nullopt;
  if (!deserter) deserter = state.departure_of(lost.peer);
  if (deserter) return desertion(*deserter, rank, status);
  const std::string text = fmt::format(
      "rank {} lost rank {} in {}: {}. Check that it is running, and that no firewall stands "
      "between the two.",
      rank, lost.peer, current_call(status), lost.cause);
  // While rank 0 watches, a death would have been announced by now.
  if (state.departure_of(0)) return Failure::of_loss(Failure::kDeath, text, lost.peer);
  return {.text = fmt::format("{} failed: {}", name_link(rank, lost.peer), text),
          .culprit = lost.peer,
          .other_end = rank};
}

}  // namespace

void Queue::blame_current_exception() {
  try {
    throw;
  } catch (const LinkLost& lost) {
    state_.report(cause_of(lost, rank_, state_));
  } catch (const FrameMismatch& mismatch) {
    state_.report(
        {fmt::format("ranks disagree: rank {} expects {} from rank {}, which sent {}. "
                     "Every send needs a recv of the same dtype and length, and every "
                     "rank must call the same collectives in the same order.",
                     rank_, describe(mismatch.expected), mismatch.peer, describe(mismatch.found)),
         -1, /*is_mismatch=*/1});
  } catch (const std::exception& error) {
    state_.report({fmt::format("rank {} failed in {}: {}", rank_, current_call(state_.status(0)),
                               error.what()),
                   rank_});
  }
}

// A rank that has left closed its links, which we would notice; but we may have no link to it.
void Queue::check_for_deserters() {
  if (calls_.empty()) return;
  const Signature& signature = calls_.front()->call.signature;
  auto deserter =
      signature.op == Op::exchange ? std::nullopt : state_.deserter_from(signature.sequence);
  for (const auto& [peer, direction, link] : executor_.waits()) {
    if (deserter || link != nullptr) continue;
    deserter = state_.departure_of(peer);
    if (deserter && executor_.has_link(peer)) deserter.reset();  // It dialed since the pass.
  }
  if (!deserter) return;
  state_.report(desertion(*deserter, rank_, state_.status(0)));
  state_.throw_failure();
}

}  // namespace lockstep::dist::detail
