#include "lockstep/dist/trace/recorder.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <utility>

namespace lockstep::dist::detail {
namespace {

using EventKind = activity::Event::Kind;

constexpr size_t kRecordsPerJob = 100'000, kFewestRecordsPerRank = 1'000;
// Shorter calls are polls that found nothing to do. They count, but are not drawn.
constexpr int64_t kShortestDrawnCallNs = 5'000;

size_t records_per_rank(int world_size) {
  return std::max(kRecordsPerJob / world_size, kFewestRecordsPerRank);
}

struct TrackStyle {
  const char *category, *track;
  int order;  // Of the track among a rank's.
};

// By EventKind.
constexpr TrackStyle kTrackStyles[] = {{"phase", "program", 1},          {"step", "steps", 0},
                                       {"call", "program", 1},           {"bucket", "buckets", 2},
                                       {"collective", "collectives", 3}, {"send", "sends", 4},
                                       {"receive", "receives", 5},       {"combine", "sums", 6}};
static_assert(std::size(kTrackStyles) == static_cast<size_t>(EventKind::combine) + 1);
constexpr int kTracks = 7, kProgramTrack = 1, kTidsPerTrack = 1 << 20;

// Slices on one lane must nest. What is in flight side by side gets lanes side by side.
class Lanes {
 public:
  // In order of beginning.
  int place(int64_t begin, int64_t end, bool may_nest) {
    for (size_t lane = 0;; ++lane) {
      if (lane == open_ends_.size()) open_ends_.emplace_back();
      std::vector<int64_t>& ends = open_ends_[lane];
      while (!ends.empty() && ends.back() <= begin) ends.pop_back();
      if (!ends.empty() && (!may_nest || end > ends.back())) continue;
      ends.push_back(end);
      return static_cast<int>(lane);
    }
  }
  int count() const { return static_cast<int>(open_ends_.size()); }

 private:
  std::vector<std::vector<int64_t>> open_ends_;
};

// The slice's name, and its arguments after "step".
std::pair<std::string, std::string> describe_slice(const Record& record) {
  const activity::Event& event = record.event;
  const auto transfer = [&] {
    return fmt::format(
        R"(,"sequence":{},"round":{},"peer":{},"offset":{},"bytes":{},"additions":{})",
        event.sequence, event.index, event.peer, event.offset, event.bytes, event.additions);
  };
  switch (event.kind) {
    case EventKind::step:
      return {fmt::format("step {}", record.step), fmt::format(R"(,"slices":{})", event.index)};
    case EventKind::bucket:
      return {fmt::format("bucket {}", event.index), fmt::format(R"(,"bytes":{})", event.bytes)};
    case EventKind::collective:
      return {event.name, fmt::format(R"(,"sequence":{},"method":"{}","bytes":{})", event.sequence,
                                      event.detail, event.bytes)};
    case EventKind::send:
      return {fmt::format("to rank {}", event.peer), transfer()};
    case EventKind::receive:
      return {fmt::format("from rank {}", event.peer), transfer()};
    case EventKind::combine:
      return {"add", transfer()};
    default:
      return {event.name, ""};
  }
}

std::string microseconds(int64_t ns) { return fmt::format("{}.{:03}", ns / 1000, ns % 1000); }

}  // namespace

void RecordWindow::add(const Record& record) {
  if (records_.size() < capacity_) return records_.push_back(record);
  const size_t kept = capacity_ / 4;
  records_[kept + dropped_++ % (capacity_ - kept)] = record;
}

Recorder::Recorder(int world_size)
    : outline_(records_per_rank(world_size) / 4),
      transfers_(records_per_rank(world_size) / 4 * 3) {}

void Recorder::enter(const activity::Event& event) {
  const auto ended = timer_.enter(event);
  const bool ends_its_step = ended && ended->end_ns == event.end_ns;
  if (ended && !ends_its_step) add_step(*ended);

  const bool adds_nothing =
      event.kind == EventKind::call &&
      (event.end_ns - event.begin_ns < kShortestDrawnCallNs ||
       activity::phase.load(std::memory_order_relaxed) == activity::Phase::waiting);
  if (adds_nothing) return;
  const int64_t step = ends_its_step ? ended->number : timer_.step();
  if (std::exchange(counted_step_, step) != step) records_in_step_ = 0;
  ++records_in_step_;
  last_end_ns_ = event.end_ns;
  (event.kind >= EventKind::send ? transfers_ : outline_).add({event, step});
  if (ends_its_step) add_step(*ended);
}

// With the number of its slices, by which a reader knows whether the windows kept them all.
void Recorder::add_step(const StepTimer::StepSpan& step) {
  outline_.add({{.kind = EventKind::step,
                 .name = "step",
                 .index = records_in_step_,
                 .begin_ns = step.begin_ns,
                 .end_ns = step.end_ns},
                step.number});
}

std::string Recorder::to_json(int rank, const std::function<int64_t(int64_t)>& shared_ns) const {
  std::vector<Record> records = outline_.records();
  records.insert(records.end(), transfers_.records().begin(), transfers_.records().end());
  std::sort(records.begin(), records.end(), [](const Record& a, const Record& b) {
    return std::pair(a.event.begin_ns, b.event.end_ns) <
           std::pair(b.event.begin_ns, a.event.end_ns);
  });

  std::string json;
  Lanes tracks[kTracks];
  for (const Record& record : records) {
    const int64_t begin = std::max<int64_t>(0, shared_ns(record.event.begin_ns));
    const int64_t end = std::max(begin, shared_ns(record.event.end_ns));
    const TrackStyle style = kTrackStyles[static_cast<int>(record.event.kind)];
    Lanes& lanes = tracks[style.order];
    const int known_lanes = lanes.count();
    const int lane = lanes.place(begin, end, /*may_nest=*/style.order == kProgramTrack);
    const int tid = (style.order + 1) * kTidsPerTrack + lane;
    if (lane == known_lanes) {
      json += fmt::format(
          ",\n"
          R"({{"name":"thread_name","ph":"M","pid":{},"tid":{},"args":{{"name":"{}"}}}})",
          rank, tid, style.track);
    }
    const auto [name, arguments] = describe_slice(record);
    fmt::format_to(
        std::back_inserter(json),
        ",\n"
        R"({{"name":"{}","cat":"{}","ph":"X","ts":{},"dur":{},"pid":{},"tid":{},"args":{{"step":{}{}}}}})",
        name, style.category, microseconds(begin), microseconds(end - begin), rank, tid,
        record.step, arguments);
  }
  return json;
}

}  // namespace lockstep::dist::detail
