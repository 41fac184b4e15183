// Streams, events and graphs. Nothing runs until someone waits for it, and then only what that wait
// depends on; in reverse order, every other stream first runs as far as it may. One or the other
// exposes a missing wait.
#include <algorithm>
#include <chrono>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "tests/emulator/emulator.h"

namespace emulator {

// The first `position` entries of a stream.
struct StreamPoint {
  cudaStream_t stream = nullptr;
  size_t position = 0;
};

// Work, or else a wait for a point.
struct StreamEntry {
  Work work;
  StreamPoint awaited;
  const void* owner = nullptr;
  size_t serial = 0;
};

// What a capture has recorded, with positions counted from its start.
struct Capture {
  struct Lane {
    cudaStream_t stream;
    std::vector<StreamEntry> entries;
    size_t work_end = 0, joined = 0;  // Positions: after its last work; waited for by the origin.
  };
  std::deque<Lane> lanes;  // The origin first.
  bool open = true;

  Lane* lane_of(cudaStream_t stream) {
    const auto found = std::find_if(lanes.begin(), lanes.end(),
                                    [&](const Lane& lane) { return lane.stream == stream; });
    return found == lanes.end() ? nullptr : &*found;
  }
};

}  // namespace emulator

struct CUstream_st {
  int card;
  bool urgent = false;
  std::deque<emulator::StreamEntry> queue;
  size_t done = 0;
  std::shared_ptr<emulator::Capture> capture;

  size_t end() const { return done + queue.size(); }
};

struct CUevent_st {
  int card;
  emulator::StreamPoint point;
  std::weak_ptr<emulator::Capture> capture;
  bool captured = false, was_queried = false;
};

struct CUgraph_st {
  std::shared_ptr<emulator::Capture> capture;
};

struct CUgraphExec_st {
  std::shared_ptr<emulator::Capture> capture;
  std::vector<cudaStream_t> streams;  // One for each lane.
};

namespace emulator {
namespace {

std::deque<CUstream_st>& all_streams() {
  static auto& streams = *new std::deque<CUstream_st>;
  return streams;
}

bool is_reached(StreamPoint point) {
  return point.stream == nullptr || point.stream->done >= point.position;
}

bool advance(StreamPoint goal);

// Runs one entry. To `insist` is to run what it waits for, too.
bool run_entry(CUstream_st& stream, bool insist) {
  const StreamEntry& entry = stream.queue.front();
  if (entry.work ? !entry.work() : !(insist ? advance(entry.awaited) : is_reached(entry.awaited))) {
    return false;
  }
  stream.queue.pop_front();
  ++stream.done;
  return true;
}

// Streams that are being advanced further up the call stack.
std::vector<cudaStream_t> advancing;

bool advance(StreamPoint goal) {
  if (is_reached(goal)) return true;
  const DeviceAccess access;
  advancing.push_back(goal.stream);
  do {
    for (CUstream_st& other : all_streams()) {
      if (!runs_in_reverse() || std::count(advancing.begin(), advancing.end(), &other) > 0)
        continue;
      while (!other.queue.empty() && run_entry(other, false)) {
      }
    }
  } while (run_entry(*goal.stream, true) && !is_reached(goal));
  advancing.pop_back();
  return is_reached(goal);
}

void wait_for(Lock& lock, StreamPoint goal) {
  while (!advance(goal)) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock.lock();
  }
}

void push_entry(cudaStream_t stream, StreamEntry entry) {
  static size_t serial = 0;
  entry.serial = ++serial;
  if (!stream->capture) return stream->queue.push_back(std::move(entry));
  Capture::Lane& lane = *stream->capture->lane_of(stream);
  lane.entries.push_back(std::move(entry));
  if (lane.entries.back().work) lane.work_end = lane.entries.size();
}

cudaError_t wait_in_capture(cudaStream_t stream, const CUevent_st& event) {
  const std::shared_ptr<Capture> capture = event.capture.lock();
  if (!event.captured) return cudaErrorStreamCaptureIsolation;
  if (!capture || !capture->open) return cudaErrorCapturedEvent;
  if (!stream->capture) {
    stream->capture = capture;
    capture->lanes.push_back({stream});
  }
  if (stream == capture->lanes.front().stream) {
    size_t& joined = capture->lane_of(event.point.stream)->joined;
    joined = std::max(joined, event.point.position);
  }
  push_entry(stream, {.awaited = event.point});
  return cudaSuccess;
}

}  // namespace

cudaError_t enqueue(cudaStream_t stream, Work work, const void* owner) {
  if (stream == nullptr) die("work on the legacy stream");
  if (stream->card != current_card()) return cudaErrorInvalidResourceHandle;
  push_entry(stream, {.work = std::move(work), .owner = owner});
  return cudaSuccess;
}

bool is_capturing(cudaStream_t stream) { return stream->capture != nullptr; }

bool advance_owner(const void* owner) {
  StreamPoint oldest;
  size_t serial = SIZE_MAX;
  for (CUstream_st& stream : all_streams()) {
    for (size_t i = 0; i < stream.queue.size(); ++i) {
      if (stream.queue[i].owner != owner || stream.queue[i].serial > serial) continue;
      serial = stream.queue[i].serial;
      oldest = {&stream, stream.done + i + 1};
    }
  }
  advance(oldest);
  return oldest.stream != nullptr;
}

cudaError_t finish_all_streams(Lock& lock) {
  for (size_t i = 0; i < all_streams().size(); ++i) {
    CUstream_st& stream = all_streams()[i];
    if (stream.capture) return cudaErrorStreamCaptureUnsupported;
    wait_for(lock, {&stream, stream.end()});
  }
  return cudaSuccess;
}

}  // namespace emulator

using emulator::begin_call;

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  const auto lock = begin_call();
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  if (flags != cudaStreamNonBlocking) emulator::die("only non-blocking streams are emulated");
  const auto lock = begin_call();
  *stream =
      &emulator::all_streams().emplace_back(CUstream_st{emulator::current_card(), priority < 0});
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  auto lock = begin_call();
  if (stream->capture) return cudaErrorStreamCaptureUnsupported;
  emulator::wait_for(lock, {stream, stream->end()});
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto lock = begin_call();
  if (emulator::has_fault(stream->urgent ? "communication_never_waits" : "compute_never_waits") ||
      event->point.stream == nullptr) {
    return cudaSuccess;
  }
  if (event->captured || stream->capture) return emulator::wait_in_capture(stream, *event);
  emulator::push_entry(stream, {.awaited = event->point});
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  const auto lock = begin_call();
  *event = new CUevent_st{emulator::current_card()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto lock = begin_call();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = begin_call();
  if (event->card != stream->card) return cudaErrorInvalidResourceHandle;
  const bool captured = stream->capture != nullptr;
  const size_t position =
      captured ? stream->capture->lane_of(stream)->entries.size() : stream->end();
  *event = {event->card, {stream, position}, stream->capture, captured};
  return cudaSuccess;
}

// Only a second query runs anything, so that whoever asks once and carries on is caught.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = begin_call();
  if (event->captured) return cudaErrorCapturedEvent;
  if (event->was_queried) emulator::advance(event->point);
  event->was_queried = true;
  return emulator::is_reached(event->point) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto lock = begin_call();
  if (event->captured) return cudaErrorCapturedEvent;
  emulator::wait_for(lock, event->point);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const auto lock = begin_call();
  if (stream->capture) return cudaErrorStreamCaptureUnsupported;
  stream->capture = std::make_shared<emulator::Capture>();
  stream->capture->lanes.push_back({stream});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = begin_call();
  const std::shared_ptr<emulator::Capture> capture = stream->capture;
  if (!capture || capture->lanes.front().stream != stream) return cudaErrorInvalidValue;
  capture->open = false;
  bool joined = true;
  for (const emulator::Capture::Lane& lane : capture->lanes) {
    lane.stream->capture = nullptr;
    joined &= lane.stream == stream || lane.joined >= lane.work_end;
  }
  *graph = joined ? new CUgraph_st{capture} : nullptr;
  return joined ? cudaSuccess : cudaErrorStreamCaptureUnjoined;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  const auto lock = begin_call();
  *executable = new CUgraphExec_st{graph->capture, {nullptr}};
  while ((*executable)->streams.size() < graph->capture->lanes.size()) {
    (*executable)
        ->streams.push_back(
            &emulator::all_streams().emplace_back(CUstream_st{emulator::current_card()}));
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const auto lock = begin_call();
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  const auto lock = begin_call();
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const auto lock = begin_call();
  const auto& lanes = executable->capture->lanes;
  executable->streams.front() = stream;
  std::vector<emulator::StreamPoint> starts;
  for (const cudaStream_t target : executable->streams) starts.push_back({target, target->end()});
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    for (emulator::StreamEntry entry : lanes[lane].entries) {
      for (size_t other = 0; other < lanes.size(); ++other) {
        if (entry.awaited.stream != lanes[other].stream) continue;
        entry.awaited = {starts[other].stream, starts[other].position + entry.awaited.position};
        break;
      }
      emulator::push_entry(starts[lane].stream, std::move(entry));
    }
  }
  return cudaSuccess;
}
