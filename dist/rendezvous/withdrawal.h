#pragma once

#include <set>

#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/dist/wire/acceptor.h"

// When one machine gives up, the job cannot form. The others hear so where the ranks meet.
namespace lockstep::dist::detail {

// How long the news waits for machines that are not there yet.
constexpr double kWithdrawalSeconds = 15;
// With the longest token, it fits into a stranger's message.
constexpr size_t kLongestCause = 2500;

// In a launcher whose ranks have ended. Machine 0 takes the place of rank 0, and any other calls
// it.
void announce_withdrawal(const Withdrawal& news, const InitMethod& meeting);

// Answers a Withdrawal, and returns it without its token if it is about the job of `ours`.
std::optional<Withdrawal> screen_withdrawal(Incoming& incoming, const Join& ours);
// Gives the news to the ranks in `seats`, and to all that call, until every machine has it. `told`
// are the machines that know already.
void spread_withdrawal(const Withdrawal& news, const Join& ours, Acceptor& acceptor,
                       std::vector<Channel> seats, std::set<int> told);
// In a rank that has heard.
[[noreturn]] void throw_withdrawal(const Withdrawal& news);

}  // namespace lockstep::dist::detail
