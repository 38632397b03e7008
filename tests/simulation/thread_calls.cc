// The linker's --wrap sends these calls of libstdc++ and libc here, from the library and the
// simulator alike. So the library runs unchanged, with its own threads, locks and timed waits.

#include <pthread.h>

#include <condition_variable>
#include <mutex>

#include "simulation/scheduler.h"

// Declares a wrapper and the function that it wraps. tests/CMakeLists.txt finds the symbols here.
#define WRAP(symbol, Result, name, ...)                       \
  Result real_##name(__VA_ARGS__) __asm__("__real_" #symbol); \
  Result name(__VA_ARGS__) __asm__("__wrap_" #symbol);        \
  Result name(__VA_ARGS__)

namespace sparsesync::test::calls {
namespace {

using ThreadBody = std::thread::_State_ptr;
using SteadyTime = std::chrono::steady_clock::time_point;

// The library polls its deadlines often. A timed wait may always end late, and that saves turns.
constexpr Seconds kShortestTimedWait{0.25};

class ScheduledBody final : public std::thread::_State {
 public:
  ScheduledBody(Scheduler& scheduler, Scheduler::Thread& thread, ThreadBody body)
      : scheduler_(scheduler), thread_(thread), body_(std::move(body)) {}

  void _M_run() override {
    scheduler_.begin(thread_);
    body_->_M_run();
    body_.reset();
    scheduler_.end();
  }

 private:
  Scheduler& scheduler_;
  Scheduler::Thread& thread_;
  ThreadBody body_;
};

Seconds end_of_timed_wait(Scheduler& scheduler, std::int64_t seconds, std::int64_t nanoseconds) {
  return std::max<Seconds>(std::chrono::seconds(seconds) + std::chrono::nanoseconds(nanoseconds),
                           scheduler.now() + kShortestTimedWait);
}

void wait_unlocked(Scheduler& scheduler, const void* event, pthread_mutex_t* mutex, Seconds until) {
  ::pthread_mutex_unlock(mutex);
  scheduler.wait(event, until);
  while (::pthread_mutex_trylock(mutex) != 0) scheduler.sleep(Seconds(0.001));
}

}  // namespace

// clang-format off
WRAP(_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE,
     void, start_thread, std::thread* thread, ThreadBody body, void (*unused)()) {
  Scheduler* scheduler = Scheduler::current();
  if (scheduler == nullptr) return real_start_thread(thread, std::move(body), unused);
  Scheduler::Thread& added = scheduler->add_thread();
  real_start_thread(thread, std::make_unique<ScheduledBody>(*scheduler, added, std::move(body)),
                    unused);
  added.id = thread->get_id();
}

WRAP(_ZNSt28__atomic_futex_unsigned_base26_M_futex_wait_until_steadyEPjjbNSt6chrono8durationIlSt5ratioILl1ELl1EEEENS2_IlS3_ILl1ELl1000000000EEEE,
     bool, await_future, void* self, unsigned* word, unsigned value, bool has_timeout,
     std::int64_t seconds, std::int64_t nanoseconds) {
  Scheduler* scheduler = Scheduler::current();
  if (scheduler == nullptr) {
    return real_await_future(self, word, value, has_timeout, seconds, nanoseconds);
  }
  const Seconds end = end_of_timed_wait(*scheduler, seconds, nanoseconds);
  if (*word == value) scheduler->wait(word, end);
  return scheduler->now() < end;
}
// clang-format on

WRAP(_ZNSt28__atomic_futex_unsigned_base19_M_futex_notify_allEPj, void, end_future,
     unsigned* word) {
  Scheduler* scheduler = Scheduler::current();
  scheduler != nullptr ? scheduler->signal(word) : real_end_future(word);
}

WRAP(_ZNSt6thread4joinEv, void, join, std::thread* thread) {
  if (Scheduler* scheduler = Scheduler::current()) scheduler->await_end(thread->get_id());
  real_join(thread);
}

WRAP(_ZNSt6chrono3_V212steady_clock3nowEv, SteadyTime, steady_now) {
  Scheduler* scheduler = Scheduler::current();
  if (scheduler == nullptr) return real_steady_now();
  return SteadyTime(std::chrono::ceil<SteadyTime::duration>(scheduler->now()));
}

// Another thread may get in before any lock.
WRAP(pthread_mutex_lock, int, lock, pthread_mutex_t* mutex) {
  Scheduler* scheduler = Scheduler::current();
  if (scheduler == nullptr) return real_lock(mutex);
  if (scheduler->random() % 8 == 0) scheduler->wait(nullptr, scheduler->now());
  while (::pthread_mutex_trylock(mutex) != 0) scheduler->sleep(Seconds(0.001));
  return 0;
}

WRAP(_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE, void, wait,
     std::condition_variable* condition, std::unique_lock<std::mutex>& held) {
  Scheduler* scheduler = Scheduler::current();
  if (scheduler == nullptr) return real_wait(condition, held);
  wait_unlocked(*scheduler, condition, held.mutex()->native_handle(), Scheduler::kNever);
}

WRAP(pthread_cond_clockwait, int, timed_wait, pthread_cond_t* condition, pthread_mutex_t* mutex,
     clockid_t clock, const timespec* until) {
  Scheduler* scheduler = Scheduler::current();
  if (scheduler == nullptr) return real_timed_wait(condition, mutex, clock, until);
  wait_unlocked(*scheduler, condition, mutex,
                end_of_timed_wait(*scheduler, until->tv_sec, until->tv_nsec));
  return 0;  // The caller reads the clock to tell a timeout.
}

WRAP(_ZNSt18condition_variable10notify_oneEv, void, notify_one, void* condition) {
  Scheduler* scheduler = Scheduler::current();
  scheduler != nullptr ? scheduler->signal(condition, false) : real_notify_one(condition);
}

WRAP(_ZNSt18condition_variable10notify_allEv, void, notify_all, void* condition) {
  Scheduler* scheduler = Scheduler::current();
  scheduler != nullptr ? scheduler->signal(condition) : real_notify_all(condition);
}

// No power is cut here, and flushing would take most of the time.
WRAP(fsync, int, flush, int /*descriptor*/) {
  return 0;
}

}  // namespace sparsesync::test::calls
