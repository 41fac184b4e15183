#include "lockstep/kernels/cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <utility>

#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep {
namespace {

constexpr int kMaxThreads = 1024;
std::atomic<int> chosen_threads{0};  // Zero until it is set or first needed.

// Kernels follow each other within microseconds, and a sleeping thread takes tens to wake.
template <class Condition>
bool spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  for (int turn = 1; !condition(); ++turn) {
    if (turn % 256 != 0) continue;
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// Workers claim the parts of one job at a time. The caller claims parts too, so a worker that is
// asleep or has lost its core delays nothing.
class ThreadPool {
 public:
  // False if another job is under way.
  bool run(int64_t count, int parts, kernels::cpu::RangeFunction function, const void* closure) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    job_ = {count, parts, function, closure};
    unfinished_ = parts;
    unclaimed_ = parts;
    start_workers(parts - 1);
    wake(work_posted_, idle_workers_);
    work();
    wait(job_done_, idle_callers_, [&] { return unfinished_ == 0; });
    const std::exception_ptr failure = std::exchange(failure_, nullptr);
    busy_.store(false, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  struct Job {
    int64_t count;
    int parts;
    kernels::cpu::RangeFunction function;
    const void* closure;
  };

  void start_workers(int wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      workers_ = kMaxThreads;  // The system allows no more. Those that run claim all the parts.
    }
  }

  void serve() {
    for (;;) {
      wait(work_posted_, idle_workers_, [&] { return unclaimed_ > 0; });
      work();
    }
  }

  void work() {
    for (int left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      const int64_t part = job_.parts - left;
      try {
        job_.function(job_.closure, job_.count * part / job_.parts,
                      job_.count * (part + 1) / job_.parts);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        failure_ = std::current_exception();
      }
      if (--unfinished_ == 0) wake(job_done_, idle_callers_);
      left = unclaimed_;
    }
  }

  template <class Condition>
  void wait(std::condition_variable& signal, std::atomic<int>& sleepers,
            const Condition& condition) {
    if (spin_until(condition)) return;
    std::unique_lock lock(mutex_);
    ++sleepers;
    signal.wait(lock, condition);
    --sleepers;
  }

  void wake(std::condition_variable& signal, const std::atomic<int>& sleepers) {
    if (sleepers == 0) return;
    const std::lock_guard lock(mutex_);
    signal.notify_all();
  }

  std::atomic<bool> busy_{false};
  int workers_ = 0;
  Job job_{};
  std::exception_ptr failure_;
  std::atomic<int> unclaimed_{0}, unfinished_{0}, idle_workers_{0}, idle_callers_{0};
  std::mutex mutex_;
  std::condition_variable work_posted_, job_done_;
};

struct ScratchBuffer {
  ~ScratchBuffer() { ::operator delete(data, kAlignment); }
  static constexpr std::align_val_t kAlignment{64};
  float* data = nullptr;
  int64_t floats = 0;
};

}  // namespace

void set_num_threads(int count) {
  if (count < 1 || count > kMaxThreads) {
    fail<InputError>("the number of threads must be 1 to {}, but is {}", kMaxThreads, count);
  }
  chosen_threads = count;
}

int num_threads() {
  if (chosen_threads == 0) chosen_threads = std::min(usable_cores(), kMaxThreads);
  return chosen_threads;
}

namespace kernels::cpu {

void run_in_parallel(int64_t count, int64_t parts, RangeFunction function, const void* closure) {
  static ThreadPool& pool = *new ThreadPool;  // Its workers live as long as the process.
  parts = std::min({parts, count, int64_t{num_threads()}});
  if (parts == 1 || HostOnlyScope::active() ||
      !pool.run(count, static_cast<int>(parts), function, closure)) {
    function(closure, 0, count);
  }
}

float* scratch(Scratch kind, int64_t floats) {
  thread_local ScratchBuffer buffers[3];
  ScratchBuffer& buffer = buffers[static_cast<int>(kind)];
  if (floats > buffer.floats) {
    ::operator delete(buffer.data, ScratchBuffer::kAlignment);
    buffer.data = static_cast<float*>(
        ::operator new((floats + 15) / 16 * 64, ScratchBuffer::kAlignment, std::nothrow));
    buffer.floats = buffer.data == nullptr ? 0 : floats;
    LOCKSTEP_REQUIRE(buffer.data != nullptr,
                     "out of memory on cpu: a kernel needs {} MiB to work in. Use smaller inputs",
                     floats >> 18);
  }
  return buffer.data;
}

}  // namespace kernels::cpu
}  // namespace lockstep
