#include "checks/ranks.h"

#include "checks/exercises.h"
#include "checks/journal.h"
#include "checks/mistake.h"

namespace course {
namespace {

constexpr int kMostCalls = 1000;

std::string place_of(CallSite site) {
  return text(std::filesystem::path(site.file).filename().string(), ':', site.line);
}

void note_call(Journal& journal, Entry entry, CallSite site) {
  entry.site = place_of(site);
  if (journal.length() > kMostCalls) {
    fail(text("There have been over ", kMostCalls, " calls, the last at ", entry.site, "."),
         "a loop that never ends, or one call for each number where one for all would do.");
  }
  journal.write(std::move(entry));
}

Transfer size_of_operand(const Tensor& tensor, CallSite site) {
  if (!tensor.defined()) {
    fail(text("The call at ", place_of(site), " is given an undefined tensor."),
         "a recv needs memory of the right size, as from empty_like, and a rank can send only "
         "what it holds.");
  }
  if (!tensor.is_contiguous()) {
    fail(text("The call at ", place_of(site), " is given a tensor with gaps."),
         "a transposed view, or a slice with a step. Pass a copy from contiguous().");
  }
  return {-1, tensor.numel(), static_cast<int64_t>(tensor.nbytes())};
}

void require_rank(int peer, const Ranks& ranks, CallSite site) {
  const int size = ranks.size();
  if (peer >= 0 && peer < size) return;
  fail(text("The call at ", place_of(site), " names rank ", peer, ", but the ranks are 0 to ",
            size - 1, "."),
       peer < 0 ? "in C++, -1 % size is -1. Add size before you take the remainder."
                : ranks.cause_of_high_peer);
}

void call_library(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    throw Lost(error.what());
  }
}

}  // namespace

void blank(CallSite site) { throw Blank(place_of(site)); }

void Ranks::transfer(const Tensor* outgoing, int to, const Tensor* incoming, int from,
                     CallSite site) {
  std::vector<dist::Message> sends, receives;
  const auto add_part = [&](const Tensor* tensor, int peer, std::vector<dist::Message>& list) {
    if (tensor == nullptr) return Transfer{};
    require_rank(peer, *this, site);
    if (peer == rank()) {
      fail(text("The call at ", place_of(site), " names the rank that makes it."),
           cause_of_own_peer);
    }
    Transfer part = size_of_operand(*tensor, site);
    part.peer = peer;
    list.push_back({peer, *tensor});
    return part;
  };
  Entry entry{.kind = Entry::message,
              .sent = add_part(outgoing, to, sends),
              .received = add_part(incoming, from, receives)};
  if (entry.sent.numbers > 0) {
    entry.first_sent = outgoing->reshape({-1})[0].item();
    // The same memory may be sent and received, and the bytes that arrive must not overtake.
    sends[0].tensor = outgoing->clone();
  }
  note_call(journal_, std::move(entry), site);
  call_library([&] { group_.exchange(sends, receives, site); });
}

void Ranks::send(const Tensor& outgoing, int to, CallSite site) {
  transfer(&outgoing, to, nullptr, -1, site);
}

void Ranks::recv(const Tensor& incoming, int from, CallSite site) {
  transfer(nullptr, -1, &incoming, from, site);
}

void Ranks::exchange(const Tensor& outgoing, int to, const Tensor& incoming, int from,
                     CallSite site) {
  transfer(&outgoing, to, &incoming, from, site);
}

// The library works on a copy, so code that reads the result too early is wrong in every run.
Pending Ranks::start(const std::string& name, const Tensor& data, CallSite site,
                     const std::function<dist::Work(const Tensor&)>& call) {
  const int number = collectives_++;
  const Transfer size = size_of_operand(data, site);
  note_call(journal_, {.kind = Entry::collective, .text = name, .sent = size, .number = number},
            site);
  const Tensor copy = data.clone();
  dist::Work work;
  call_library([&] { work = call(copy); });
  Pending pending;
  pending.finish_ = [=, this, finished = std::make_shared<bool>()](CallSite wait_site) {
    if (*finished) return;
    *finished = true;
    note_call(journal_, {.kind = Entry::wait, .text = name, .number = number}, wait_site);
    call_library([&] { work.wait(); });
    data.copy_(copy);
  };
  return pending;
}

void Ranks::broadcast(const Tensor& data, int root, CallSite site) {
  require_rank(root, *this, site);
  start(text("broadcast from rank ", root), data, site, [&](const Tensor& copy) {
    return group_.broadcast_async(copy, root, site);
  }).wait(site);
}

void Ranks::all_reduce(const Tensor& data, CallSite site) {
  all_reduce_async(data, site).wait(site);
}

Pending Ranks::all_reduce_async(const Tensor& data, CallSite site) {
  return start("all_reduce", data, site, [&](const Tensor& copy) {
    return group_.all_reduce_async(copy, dist::ReduceOp::sum, site);
  });
}

}  // namespace course
