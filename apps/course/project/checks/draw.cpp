#include "checks/draw.h"

#include <algorithm>
#include <cmath>

namespace course {
namespace {

// A number is (its place + 1) * kPlaceUnit, plus one bit for its rank.
constexpr int64_t kPlaceUnit = 1 << kMostDrawnRanks;

// -1 if it is no sum of different ranks' numbers.
int64_t place_in_tensor(float value) {
  if (value < 1 || value > 1e9) return -1;
  const int64_t whole = std::llround(value);
  const int ranks = std::popcount(static_cast<uint64_t>(whole % kPlaceUnit));
  return ranks == 0 || whole / kPlaceUnit % ranks != 0 ? -1 : whole / kPlaceUnit / ranks - 1;
}

std::string json_string(const std::string& words) {
  std::string json = "\"";
  for (const char c : words) {
    if (c == '"' || c == '\\' || c == '\n') json += '\\';
    json += c == '\n' ? 'n' : c >= 0 && c < ' ' ? ' ' : c;
  }
  return json + '"';
}

class TraceWriter {
 public:
  TraceWriter(const Outcome& outcome, const std::string& method)
      : outcome_(outcome), additions_(outcome.journals.size()) {
    for (const auto& journal : outcome.journals) {
      if (!journal.empty()) start_ = std::min(start_, journal.front().seconds);
    }
    for (size_t rank = 0; rank < outcome.journals.size(); ++rank) {
      const auto& journal = outcome.journals[rank];
      if (journal.empty()) continue;
      add_slice("all_reduce", "collective", rank, 0, journal.size() - 1,
                text(R"("method":)", json_string(method), R"(,"bytes":)",
                     sizeof(float) * journal[0].watched.size()));
    }
    for (const Delivery& delivery : outcome.replay.deliveries) add_delivery(delivery);
  }

  std::string json() const {
    std::string ranks;
    for (int rank = 0; rank < std::ssize(outcome_.journals); ++rank) {
      const auto& journal = outcome_.journals[rank];
      ranks += text(rank == 0 ? "" : ",",
                    R"({"host":"this machine","device":"cpu","traced":true,"contexts":[],)",
                    R"("context_bytes":0,"dropped":0,"clock_error_ns":0,"loading":0,)",
                    R"("computing":0,"waiting":0,"other":0,"pid":)",
                    journal.empty() ? 0 : journal[0].number, R"(,"transferring":)",
                    journal.empty() ? 0 : journal.back().seconds - journal[0].seconds,
                    R"(,"bytes_sent":)", outcome_.bytes_sent(rank), R"(,"additions":)",
                    additions_[rank], "}");
    }
    return text(R"({"traceEvents":[)", events_, R"(],"lockstep":{"format":1,"backend":"shm",)",
                R"("reduces_on":"the CPU, in your code","steps":0,"slowest_rank":0,"failure":)",
                json_string(outcome_.failure), R"(,"findings":["Your all-reduce took )",
                counted(outcome_.replay.hops, "hop"), R"(."],"ranks":[)", ranks, "]}}\n");
  }

 private:
  void add_delivery(const Delivery& delivery) {
    const Entry& send = outcome_.journals[delivery.from][delivery.send];
    const auto& receiver = outcome_.journals[delivery.to];
    const int64_t place = place_in_tensor(send.first_sent);
    const Entry& next = receiver[std::min(delivery.recv + 1, receiver.size() - 1)];
    if (place < 0 || place + send.sent.numbers > std::ssize(next.watched)) return;
    // By its next call, the receiver holds just what arrived if it copied, and more if it added.
    const float before = receiver[delivery.recv].watched[place], after = next.watched[place];
    if (after == before && after != send.first_sent) return;  // It dropped what arrived.
    const int64_t additions = after == send.first_sent ? 0 : send.sent.numbers;
    additions_[delivery.to] += additions;
    const std::string common = text(R"("round":)", delivery.hop - 1, R"(,"offset":)",
                                    sizeof(float) * place, R"(,"bytes":)", send.sent.bytes);
    add_slice(text("to rank ", delivery.to), "send", delivery.from, delivery.send,
              delivery.send + 1, text(common, R"(,"peer":)", delivery.to));
    add_slice(text("from rank ", delivery.from), "receive", delivery.to, delivery.recv,
              delivery.recv + 1,
              text(common, R"(,"peer":)", delivery.from, R"(,"additions":)", additions));
  }

  // It lasts from one entry of the rank's journal to another.
  void add_slice(const std::string& name, const char* category, size_t rank, size_t first,
                 size_t last, const std::string& arguments) {
    const auto& journal = outcome_.journals[rank];
    const double begin = journal[first].seconds;
    const double end = journal[std::min(last, journal.size() - 1)].seconds;
    events_ += text(events_.empty() ? "\n" : ",\n", R"({"ph":"X","name":")", name, R"(","cat":")",
                    category, R"(","pid":)", rank, R"(,"tid":")", category, R"(","ts":)",
                    1e6 * (begin - start_), R"(,"dur":)", 1e6 * (end - begin),
                    R"(,"args":{"step":0,"sequence":1,)", arguments, "}}");
  }

  const Outcome& outcome_;
  std::vector<int64_t> additions_;
  double start_ = INFINITY;
  std::string events_;
};

}  // namespace

Tensor traceable_numbers(int64_t length, int rank) {
  return (arange(length, DType::f32) + 1) * static_cast<double>(kPlaceUnit) + (1 << rank);
}

std::string trace_of(const Outcome& outcome, const std::string& method) {
  return TraceWriter(outcome, method).json();
}

}  // namespace course
