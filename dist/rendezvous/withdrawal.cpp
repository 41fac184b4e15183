#include "lockstep/dist/rendezvous/withdrawal.h"

#include <thread>
#include <utility>

#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/rendezvous.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

// Says once, after a second, why this process has not ended.
class Lingering {
 public:
  bool goes_on() {
    if (deadline_.elapsed() > 1 && !std::exchange(has_said_why_, true)) {
      log_notice(fmt::format("the job cannot form. Waiting up to {:g} s to tell the other machines",
                             kWithdrawalSeconds));
    }
    return !deadline_.has_run_out();
  }

 private:
  Deadline deadline_{kWithdrawalSeconds};
  bool has_said_why_ = false;
};

// A rank 0 that is still ending its last attempt hangs up, so only an answer counts.
void send_withdrawal(const Withdrawal& news, const InitMethod& meeting) {
  const std::vector<Address> addresses = Address::resolve(meeting.host, meeting.port);
  for (Lingering lingering; !addresses.empty() && lingering.goes_on();) {
    for (const Address& address : addresses) {
      Channel channel(connect_to(
          address, [&, in_time = for_at_most(2)] { return lingering.goes_on() && in_time(); }));
      channel.send(news);
      if (channel.await([&] { return lingering.goes_on(); })) return;
    }
    std::this_thread::sleep_for(std::chrono::duration<double>(kTickSeconds));
  }
}

}  // namespace

void announce_withdrawal(const Withdrawal& news, const InitMethod& meeting) {
  if (news.machine != 0) return send_withdrawal(news, meeting);
  if (Address::resolve(meeting.host, meeting.port).empty()) return;
  Handle listener = open_meeting_port(numeric_address(meeting), meeting.port);
  if (!listener) return;
  Acceptor acceptor;
  acceptor.add(std::move(listener));
  Withdrawal answer = news;
  answer.token.clear();
  spread_withdrawal(answer, {.world_size = news.world_size, .token = news.token}, acceptor, {}, {});
}

std::optional<Withdrawal> screen_withdrawal(Incoming& incoming, const Join& ours) {
  auto news = incoming.greeting.as<Withdrawal>();
  if (!news) return std::nullopt;
  incoming.channel.send(Accept{});  // The same for a stranger, who learns nothing.
  const bool is_ours = same_secret(news->token, ours.token) && ours.nonce.empty() &&
                       ours.job.empty() && news->world_size == ours.world_size &&
                       news->ranks_per_machine > 0 && news->machine > 0 &&
                       news->machine < ours.world_size / news->ranks_per_machine;
  news->token.clear();
  return is_ours ? news : std::nullopt;
}

// One rank of a machine is enough, since its launcher ends the rest. The ranks beside rank 0 hear
// last, or their launcher would end rank 0 too soon.
void spread_withdrawal(const Withdrawal& news, const Join& ours, Acceptor& acceptor,
                       std::vector<Channel> seats, std::set<int> told) {
  const int per_machine = news.ranks_per_machine;
  told.insert(0);
  seats.resize(ours.world_size);
  Poller poller;
  for (Lingering lingering;;) {
    for (int rank = per_machine; rank < ours.world_size; ++rank) {
      if (!seats[rank].is_open()) continue;
      std::exchange(seats[rank], Channel()).send(news);
      told.insert(rank / per_machine);
    }
    if (std::ssize(told) >= ours.world_size / per_machine || !lingering.goes_on()) break;
    poller.clear();
    acceptor.watch_with(poller);
    poller.wait();
    for (Incoming& incoming : acceptor.admit(poller)) {
      if (const auto other = screen_withdrawal(incoming, ours)) told.insert(other->machine);
      if (const auto join = screen_join(incoming, ours))
        seats[join->rank] = std::move(incoming.channel);
    }
  }
  for (Channel& seat : seats) seat.send(news);
}

void throw_withdrawal(const Withdrawal& news) {
  note_peer_failure(fmt::format("machine {}", news.machine));
  note_no_job();
  const std::string cause = printable(news.cause, kLongestCause);
  if (news.is_bad_input) throw InputError(cause);
  throw Error(cause);
}

}  // namespace lockstep::dist::detail
