#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "lockstep/dist/os/signals.h"
#include "lockstep/kernels/error.h"

namespace lockstep::dist::detail {

// The queue's lock, and the thread that holds it whenever there is work and no caller wants it.
// A caller takes its turn with a std::lock_guard.
class ProgressThread {
 public:
  // The waker ends the thread's sleep on the links.
  explicit ProgressThread(const Waker& waker) : waker_(waker) {}
  ~ProgressThread() {
    if (!thread_.joinable()) return;
    lock();
    closing_ = true;
    unlock();
    thread_.join();
  }

  bool try_lock() { return mutex_.try_lock(); }
  void lock() {
    if (mutex_.try_lock()) return;
    ++waiting_callers_;
    waker_.wake();
    mutex_.lock();
    --waiting_callers_;
  }
  void unlock() {
    const bool hand_over = thread_.joinable() && (has_work() || closing_);
    mutex_.unlock();
    if (hand_over) turn_.notify_one();
  }

  bool has_work() const { return has_work_.load(std::memory_order_relaxed); }
  void set_has_work(bool has_work) { has_work_.store(has_work, std::memory_order_relaxed); }
  bool should_pause() const { return !has_work() || waiting_callers_ > 0; }

  // Under the lock; only the first call counts. `work` must return once should_pause().
  void start(auto work) {
    if (thread_.joinable()) return;
    thread_ = start_background_thread([this, work] {
      for (std::unique_lock lock(mutex_);;) {
        turn_.wait(lock, [&] { return closing_ || !should_pause(); });
        if (closing_) return;
        try {
          work();
        } catch (const Error&) {
          return;  // The job has failed, and the caller's next call throws the cause.
        }
      }
    });
  }

 private:
  const Waker& waker_;
  std::mutex mutex_;
  std::condition_variable turn_;
  std::atomic<bool> has_work_{false};
  std::atomic<int> waiting_callers_{0};
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace lockstep::dist::detail
