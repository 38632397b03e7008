#include "simulation/scheduler.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>

namespace sparsesync::test {
namespace {

thread_local Scheduler* this_threads_scheduler = nullptr;

void await_turn(Scheduler::Thread& thread) {
  while (::sem_wait(&thread.turn) != 0) continue;
}

}  // namespace

Scheduler::Scheduler(std::uint64_t seed) : random_(seed), running_(&add_thread()) {
  this_threads_scheduler = this;
  // Handing the turn to a thread on another core takes several times as long.
  cpu_set_t core{};
  CPU_SET(::sched_getcpu(), &core);
  ::sched_getaffinity(0, sizeof(cores_), &cores_);
  ::sched_setaffinity(0, sizeof(core), &core);
}

Scheduler::~Scheduler() {
  ::sched_setaffinity(0, sizeof(cores_), &cores_);
  this_threads_scheduler = nullptr;
}

Scheduler* Scheduler::current() {
  return this_threads_scheduler;
}

void Scheduler::sleep(Seconds duration) {
  wait(nullptr, now_ + std::max(duration, Seconds(1e-6)));
}

void Scheduler::wait(const void* event, Seconds until) {
  Thread& self = *running_;
  self.event = event;
  self.wakes_at = until;
  Thread& next = choose_next();
  if (&next == &self) return;
  ::sem_post(&next.turn);
  await_turn(self);
}

void Scheduler::signal(const void* event, bool wakes_all) {
  for (Thread& thread : threads_) {
    if (thread.event != event) continue;
    thread.event = nullptr;
    thread.wakes_at = now_;
    if (!wakes_all) return;
  }
}

Scheduler::Thread& Scheduler::add_thread() {
  Thread& thread = threads_.emplace_back();
  ::sem_init(&thread.turn, 0, 0);
  return thread;
}

void Scheduler::begin(Thread& thread) {
  await_turn(thread);
  this_threads_scheduler = this;
}

void Scheduler::end() {
  this_threads_scheduler = nullptr;
  signal(running_);
  threads_.remove_if([&](const Thread& thread) { return &thread == running_; });
  ::sem_post(&choose_next().turn);
}

void Scheduler::await_end(std::thread::id id) {
  const auto thread = std::find_if(threads_.begin(), threads_.end(),
                                   [&](const Thread& one) { return one.id == id; });
  if (thread != threads_.end()) wait(&*thread);
}

Scheduler::Thread& Scheduler::choose_next() {
  Seconds first = kNever;
  for (const Thread& thread : threads_) first = std::min(first, thread.wakes_at);
  if (first == kNever) {
    std::cout << "a deadlock: every thread waits for another" << std::endl;
    std::abort();
  }
  now_ = std::max(now_, first);
  std::uint64_t ready = 0;
  for (Thread& thread : threads_) {
    if (thread.wakes_at <= now_ && random_() % ++ready == 0) running_ = &thread;
  }
  running_->event = nullptr;
  return *running_;
}

}  // namespace sparsesync::test
