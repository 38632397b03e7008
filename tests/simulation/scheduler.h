#pragma once

#include <sched.h>
#include <semaphore.h>

#include <list>
#include <thread>

#include "sparsesync/runtime.h"
#include "support/model.h"

namespace sparsesync::test {

// Runs real threads one at a time, in an order that follows from a seed, on a clock that moves only
// while all of them wait. It takes in the thread that makes it, and every thread that one of its
// threads starts. thread_calls.cc brings the standard library's waits here.
class Scheduler final : public Runtime {
 public:
  struct Thread {
    sem_t turn{};
    std::thread::id id;
    const void* event = nullptr;
    Seconds wakes_at{0};
  };
  static constexpr Seconds kNever = Seconds::max();

  explicit Scheduler(std::uint64_t seed);
  ~Scheduler() override;
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // Null on a thread that no scheduler runs.
  static Scheduler* current();

  Seconds now() override { return now_; }
  Seconds wall_time() override { return now_; }
  void sleep(Seconds duration) override;
  std::uint64_t random() override { return random_(); }

  // Lets other threads run, until `event` is signalled or the clock reaches `until`.
  void wait(const void* event, Seconds until = kNever);
  void signal(const void* event, bool wakes_all = true);

  // A thread's parent calls the first, and the thread calls the other two.
  Thread& add_thread();
  void begin(Thread& thread);
  void end();
  void await_end(std::thread::id id);

 private:
  Thread& choose_next();

  cpu_set_t cores_{};  // That the first thread could use before.
  Random random_;
  Seconds now_{0};
  std::list<Thread> threads_;
  Thread* running_;
};

}  // namespace sparsesync::test
