#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string_view>
#include <thread>

namespace sparsesync {

using Seconds = std::chrono::duration<double>;

// Time and randomness. Replace it to run the library in a simulation. Any thread may call it.
class Runtime {
 public:
  virtual ~Runtime() = default;
  virtual Seconds now() = 0;  // Never goes back.
  virtual void sleep(Seconds duration) = 0;
  virtual std::uint64_t random() = 0;
  // Since 1970. It is only recorded and shown. This one is the system's.
  virtual Seconds wall_time();
};

std::shared_ptr<Runtime> system_runtime();

// The cores that this process may run on, divided among the ranks of its host, and at most eight.
int default_threads();

// Taken by every call that can block.
struct CallOptions {
  // Without one, computing takes as long as it takes, and each wait ends after ten minutes.
  std::optional<Seconds> timeout;
  std::stop_token stop;
  // Called often, on the calling thread only, with the share of the current stage that is done.
  // It may throw to abandon the call.
  std::function<void(double)> on_progress;
  // Told, on the calling thread only, of each failure that the call answers by trying again.
  std::function<void(std::string_view)> on_retry;
};

// One call's CallOptions with the clock running, as passed to a Store or a Group.
class Deadline {
 public:
  explicit Deadline(CallOptions options = {}, std::shared_ptr<Runtime> runtime = system_runtime());

  // Throws TimeoutError if the call must end. `doing` completes "timed out while ...".
  void check(std::string_view doing) const;
  void report(std::string_view doing, double share_done) const;
  void report_retry(std::string_view failure) const;
  // Sleeps in short slices with a check between them.
  void sleep(Seconds duration, std::string_view doing) const;

  // This deadline, or ten minutes from now if it has no timeout.
  [[nodiscard]] Deadline for_waiting() const;
  // This deadline, or `longest` from now if that comes first.
  [[nodiscard]] Deadline within(Seconds longest) const;
  // A new deadline on the same clock, for tidying up after this one has ended.
  [[nodiscard]] Deadline afterwards(Seconds timeout) const;
  // This timeout with another stop token, and no progress callback, for a helper thread.
  [[nodiscard]] Deadline stopped_by(std::stop_token stop) const;
  [[nodiscard]] Seconds remaining() const;
  [[nodiscard]] const std::stop_token& stop_token() const { return options_.stop; }
  [[nodiscard]] Runtime& runtime() const { return *runtime_; }

 private:
  CallOptions options_;
  std::shared_ptr<Runtime> runtime_;
  Seconds start_;
  std::thread::id caller_ = std::this_thread::get_id();
  mutable double share_done_ = 0;
};

}  // namespace sparsesync
