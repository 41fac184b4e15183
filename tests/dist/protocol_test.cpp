// The algorithms on a simulated network, and the parsers on damaged input. LOCKSTEP_FUZZ_SECONDS
// and LOCKSTEP_FUZZ_SEED turn the quick seeded fuzzing into a long run.
#include <sys/socket.h>

#include <deque>
#include <map>
#include <random>

#include "lockstep/dist/collectives/algorithms.h"
#include "lockstep/dist/collectives/executor.h"
#include "lockstep/dist/monitor/failure_detector.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/rendezvous.h"
#include "lockstep/kernels/detail/activity.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

using namespace dist::detail;
using dist::Algorithm;

// Holds little, and takes a random number of bytes, so frames and elements are cut anywhere.
class StingyLink final : public Link {
 public:
  StingyLink(std::string& out, std::string& in, size_t capacity, std::mt19937& random)
      : out_(out), in_(in), capacity_(capacity), random_(random) {}

  size_t write(ByteSpan header, ByteSpan payload) override {
    const size_t before = out_.size(), limit = before + random_() % (capacity_ - before + 1);
    for (const ByteSpan part : {header, payload}) {
      const size_t taken = std::min(part.size(), limit - out_.size());
      if (taken > 0) out_.append(reinterpret_cast<const char*>(part.data()), taken);
    }
    return out_.size() - before;
  }
  ByteSpan peek(size_t least, size_t) override {
    return in_.size() < least ? ByteSpan() : std::as_bytes(std::span(in_));
  }
  void consume(size_t bytes) override { in_.erase(0, bytes); }
  size_t read(std::span<std::byte> into) override {
    const size_t bytes = in_.copy(reinterpret_cast<char*>(into.data()), into.size());
    consume(bytes);
    return bytes;
  }
  bool prepare_to_sleep(Ready, Poller&) override { return true; }

 private:
  std::string &out_, &in_;
  size_t capacity_;
  std::mt19937& random_;
};

// Runs all ranks' plans in this thread, in a random order, and checks the sums.
void simulate_all_reduce(Algorithm algorithm, int ranks, int64_t count, size_t capacity) {
  std::mt19937 random(ranks);
  std::map<std::pair<int, int>, std::string> wires;
  std::map<std::pair<int, int>, StingyLink> links;
  const Signature signature{1, count, 0, Op::all_reduce, DType::i64};
  std::vector<Tensor> data;
  std::deque<Plan> plans;
  std::deque<Executor> executors;
  for (int rank = 0; rank < ranks; ++rank) {
    data.push_back(arange(count).mul_(rank + 1));
    plan_call(plans.emplace_back(rank, ranks), {signature, {}, data[rank], data[rank]}, algorithm);
    executors.emplace_back(ranks, [&, rank](int peer) {
      return &links
                  .try_emplace({rank, peer}, wires[{rank, peer}], wires[{peer, rank}], capacity,
                               random)
                  .first->second;
    });
  }
  for (int idle = 0; idle < 40 * ranks; ++idle) {
    const size_t rank = random() % ranks;
    executors[rank].begin_pass();
    if (executors[rank].advance(plans[rank], signature)) idle = 0;
  }
  const Tensor expected = arange(count).mul_(ranks * (ranks + 1) / 2.0);
  for (int rank = 0; rank < ranks; ++rank) {
    ASSERT_EQ(plans[rank].completed, std::ssize(plans[rank].steps)) << "deadlock at " << ranks;
    ASSERT_TRUE(same_bits(data[rank], expected)) << to_string(algorithm) << " at " << ranks;
  }
  for (const auto& [ends, unread] : wires) EXPECT_EQ(unread, "");
}

constexpr Algorithm kAlgorithms[] = {Algorithm::ring, Algorithm::halving_doubling,
                                     Algorithm::direct, Algorithm::bcube};

TEST(Algorithms, NeedNoBufferingAndSuitAnyWorldSize) {
  for (Algorithm algorithm : kAlgorithms) {
    for (int ranks : {2, 3, 4, 6, 7, 9, 12, 13, 15, 16, 17}) {
      for (int64_t count : {0, 5, 61}) simulate_all_reduce(algorithm, ranks, count, 70);
    }
    for (int ranks : {2, 3}) simulate_all_reduce(algorithm, ranks, 330'001, 50'000);
  }
}

// A line for each hop: to whom the rank sends how many of 36 elements, and from whom it receives.
std::string bcube_hops(int rank, int ranks) {
  Plan plan(rank, ranks);
  const Tensor data = zeros({36});
  bcube_all_reduce(plan, Slice::of(data));
  std::map<int, std::pair<std::string, std::string>> hops;
  for (const Step& step : plan.steps) {
    if (step.peer < 0) continue;
    auto& [to, from] = hops[step.round];
    if (step.kind == Step::Kind::send) {
      to += fmt::format("{} to {}, ", step.slice.count, step.peer);
    } else {
      from += fmt::format(" {}", step.peer);
    }
  }
  std::string text;
  for (const auto& [round, hop] : hops)
    text += fmt::format("{}: {}from{}\n", round, hop.first, hop.second);
  return text;
}

TEST(Algorithms, BcubeHasAGroupForEachPrimeFactor) {
  EXPECT_EQ(bcube_hops(4, 9),
            "0: 12 to 5, 12 to 3, from 3 5\n"
            "1: 4 to 7, 4 to 1, from 1 7\n"
            "2: 4 to 7, 4 to 1, from 1 7\n"
            "3: 12 to 5, 12 to 3, from 3 5\n");
  EXPECT_EQ(bcube_hops(8, 9),
            "0: 12 to 6, 12 to 7, from 7 6\n"
            "1: 4 to 2, 4 to 5, from 5 2\n"
            "2: 4 to 2, 4 to 5, from 5 2\n"
            "3: 12 to 6, 12 to 7, from 7 6\n");
  EXPECT_EQ(bcube_hops(6, 12),
            "0: 18 to 7, from 7\n"
            "1: 9 to 4, from 4\n"
            "2: 3 to 10, 3 to 2, from 2 10\n"
            "3: 3 to 10, 3 to 2, from 2 10\n"
            "4: 9 to 4, from 4\n"
            "5: 18 to 7, from 7\n");
  const auto count_hops = [](int rank, int ranks) {
    const std::string text = bcube_hops(rank, ranks);
    return std::count(text.begin(), text.end(), '\n');
  };
  for (int rank = 0; rank < 9; ++rank) EXPECT_EQ(count_hops(rank, 9), 4);
  for (int rank = 0; rank < 12; ++rank) EXPECT_EQ(count_hops(rank, 12), 6);
}

TEST(Algorithms, TraceEveryTransfer) {
  struct Counter : activity::Tracer {
    void record(const activity::Event& event) override {
      if (event.kind == activity::Event::Kind::send) sent += event.bytes;
      additions += event.additions;
      last_round = std::max(last_round, event.index);
    }
    int64_t sent = 0, additions = 0, last_round = 0;
  } counter;
  activity::tracer = &counter;
  simulate_all_reduce(Algorithm::ring, 4, 100, 1000);
  activity::tracer = nullptr;
  EXPECT_EQ(counter.sent, 2 * 3 * 800);
  EXPECT_EQ(counter.additions, 3 * 100);
  EXPECT_EQ(counter.last_round, 5);
}

class Fuzz : public testing::Test {
 protected:
  void repeat(const std::function<void()>& trial) {
    const int64_t seconds = parse_integer(environment("LOCKSTEP_FUZZ_SECONDS")).value_or(0);
    const int64_t end = activity::now_ns() + seconds * 1'000'000'000;
    int trials = 0;
    for (; (trials < 4000 || activity::now_ns() < end) && !HasFailure(); ++trials) trial();
    if (seconds > 0) std::printf("%d trials\n", trials);
  }

  size_t below(size_t limit) { return random_() % limit; }

  std::string damaged(std::string bytes) {
    for (size_t edits = below(4); edits > 0 && !bytes.empty(); --edits) {
      const size_t at = below(bytes.size());
      const uint32_t lengths[] = {0, 1, 4095, 4097, 1u << 22, INT32_MAX, UINT32_MAX};
      switch (below(6)) {
        case 0:
          bytes.resize(at);
          break;
        case 1:
          bytes.erase(at, below(9));
          break;
        case 2:
          bytes.insert(at, bytes.substr(below(bytes.size()), below(40)));
          break;
        case 3:
          bytes.replace(at, 4, encode(lengths[below(std::size(lengths))]));
          break;
        case 4:
          bytes[at] = static_cast<char>(bytes[at] ^ 1 << below(8));
          break;
        default:
          bytes[at] = static_cast<char>(random_());
      }
    }
    return bytes;
  }

  // A socket from which these bytes can be read, followed by its end.
  static Handle socket_holding(const std::string& bytes) {
    int ends[2];
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    send_some(Handle(ends[0]), std::as_bytes(std::span(bytes)));
    return Handle(ends[1]);
  }

  // Half of the time the damage lies behind a sound header, so that it reaches the fields.
  template <class Message>
  std::string damaged_packet(const Message& message) {
    const bool inside = below(2) == 0;
    const std::string body = inside ? damaged(encode(message)) : encode(message);
    const PacketHeader header{.type = Message::kType, .size = static_cast<uint32_t>(body.size())};
    const std::string packet =
        std::string(reinterpret_cast<const char*>(&header), sizeof header) + body;
    return inside ? packet : damaged(packet);
  }

  std::mt19937_64 random_{
      static_cast<uint64_t>(parse_integer(environment("LOCKSTEP_FUZZ_SEED")).value_or(1))};
};

template <class... Message>
void expect_faithful_decoding(const Packet& packet) {
  const auto check = [&](const auto& message) {
    EXPECT_TRUE(!message || encode(*message) == packet.body);
  };
  (check(packet.as<Message>()), ...);
}

TEST_F(Fuzz, Handshakes) {
  const Join ours{0, 4, "token", "nonce", "7.0", "machine"};
  int admitted = 0;
  repeat([&] {
    Channel channel(
        socket_holding(below(2) ? damaged_packet(Join{2, 4, "token", "nonce", "7.0", "other"})
                                : damaged_packet(Dial{3, "session", "/proc/1/fd/2", "stamp"})));
    const auto packet = channel.receive();
    if (!packet) return;
    EXPECT_LE(packet->body.size(), kHandshakeLimit);
    expect_faithful_decoding<Join, Dial>(*packet);
    Incoming incoming{std::move(channel), *packet};
    if (const auto join = screen_join(incoming, ours)) {
      ++admitted;
      EXPECT_TRUE(join->token == "token" && join->world_size == 4 && join->rank >= 1 &&
                  join->rank < 4);
    }
  });
  EXPECT_GT(admitted, 0);
}

TEST_F(Fuzz, ControlMessages) {
  const Peer peer{"host", "machine", 42, "::1", 80, "0-1", "avx2", "choices"};
  repeat([&] {
    const std::string packets[] = {
        damaged_packet(Status{3, 9, 8, "forward", "barrier", "a.cpp:1", 1, 2, 40}),
        damaged_packet(Roster{{peer, peer}}),
        damaged_packet(Failure{"text", 1, 1}),
        damaged_packet(Goodbye{1, 5, 0}),
        damaged_packet(Welcome{"session", 1}),
        damaged_packet(Refusal{"reason"}),
        damaged_packet(Overview{"table"})};
    Channel channel(socket_holding(packets[below(std::size(packets))] + packets[0] + packets[1]));
    channel.raise_limit();
    FailureDetector detector({}, {peer, peer, peer});
    while (const auto packet = channel.receive()) {
      expect_faithful_decoding<Status, Roster, Failure, Goodbye, Welcome, Refusal, Overview, Accept,
                               Peer>(*packet);
      if (const auto status = packet->as<Status>())
        detector.hear(static_cast<int>(below(3)), *status, 0);
    }
    EXPECT_FALSE(channel.is_open());
    if (const auto advice = detector.advice(1)) {
      EXPECT_LT(advice->recipient, 3);
    }
    EXPECT_TRUE(detector.verdict(100));
  });
}

TEST_F(Fuzz, Frames) {
  const Signature signature{3, 20, 0, Op::all_reduce};
  const FrameHeader header{signature, 80};
  const std::string sound_header(reinterpret_cast<const char*>(&header), sizeof header);
  repeat([&] {
    const std::string frame = damaged(sound_header + std::string(80, '\1'));
    const auto link = make_tcp_link(1, socket_holding(frame));
    std::vector<float> data(20);  // Not from the tensor cache, so that a sanitizer knows its end.
    const Slice slice{reinterpret_cast<std::byte*>(data.data()), 0, 20};
    Plan plan(0, 2);
    below(2) ? plan.receive(1, slice) : plan.receive_combine(1, slice, slice);
    Executor executor(2, [&](int) { return link.get(); });
    try {
      while (plan.completed == 0) executor.begin_pass(), executor.advance(plan, signature);
    } catch (const FrameMismatch& mismatch) {
      EXPECT_NE(describe(mismatch.found), "");
    } catch (const LinkLost&) {
      EXPECT_LT(frame.size(), sizeof header + 80);
    }
    EXPECT_EQ(plan.completed == 1,
              frame.starts_with(sound_header) && frame.size() >= sizeof header + 80);
  });
}

TEST_F(Fuzz, Addresses) {
  repeat([&] {
    if (const auto method = parse_init_method(damaged("tcp://[fd00::1]:29500"))) {
      EXPECT_TRUE(method->port >= 1 && method->port <= 65535 && !method->host.empty());
    }
    const std::string list = damaged("rack[1-2]n[08-11,15],gpu7");
    EXPECT_LE(first_slurm_host(list).size(), list.size());
    const std::string posted =
        damaged(encode(PublishedAddress{"nonce", "machine", {"::1", 80}, {"10.0.0.1", "::2"}, 81}));
    const auto published = decode<PublishedAddress>(posted);
    EXPECT_TRUE(!published || encode(*published) == posted);
  });
}

}  // namespace
}  // namespace lockstep::test
