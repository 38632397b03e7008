#pragma once

#include <array>
#include <deque>
#include <functional>
#include <list>
#include <vector>

#include "emulator.h"

namespace sparsesync::emulator {

// Work runs only when something waits for it.
class Stream {
 public:
  explicit Stream(int on_device) : device(on_device) {}

  void enqueue(std::function<void()> work) { waiting_.push_back(std::move(work)); }
  [[nodiscard]] std::uint64_t enqueued() const { return started_ + waiting_.size(); }

  void run_until(std::uint64_t count) {
    while (started_ < count) {
      const std::function<void()> work = std::move(waiting_.front());
      waiting_.pop_front();
      ++started_;
      work();
    }
  }

  const int device;

 private:
  std::deque<std::function<void()>> waiting_;
  std::uint64_t started_ = 0;
};

// How far some streams must have got.
struct Event {
  void add(Stream& stream) { marks.emplace_back(&stream, stream.enqueued()); }
  void await() const {
    for (const auto& [stream, count] : marks) stream->run_until(count);
  }

  std::vector<std::pair<Stream*, std::uint64_t>> marks;
};

struct Context {
  Stream& make_stream() { return streams.emplace_back(device); }
  [[nodiscard]] Event all_work() {
    Event event;
    for (Stream& stream : streams) event.add(stream);
    return event;
  }

  int device = 0;
  std::list<Stream> streams{Stream(device)};  // The first is the default stream.
  std::list<Event> events;
};

inline Context& context_of(int device) {
  static auto& contexts = *new std::array<Context, kDevices>{{{0}, {1}}};
  return contexts.at(device);
}

}  // namespace sparsesync::emulator
