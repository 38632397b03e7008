#include "sparsesync/runtime.h"

#include <sys/random.h>

#include <algorithm>
#include <limits>

#include "base/fail.h"

namespace sparsesync {
namespace {

constexpr Seconds kLongestWait{600};
constexpr Seconds kSleepSlice{0.05};
// Whoever stops a helper thread then waits for it.
constexpr Seconds kStoppableSleepSlice{0.005};

class SystemRuntime final : public Runtime {
 public:
  Seconds now() override { return std::chrono::steady_clock::now().time_since_epoch(); }
  void sleep(Seconds duration) override { std::this_thread::sleep_for(duration); }
  // It keeps no state for forked processes to share, and needs no descriptor.
  std::uint64_t random() override {
    std::uint64_t number = 0;
    while (::getrandom(&number, sizeof(number), 0) < 0) {
      if (errno != EINTR) fail<StoreError>("the kernel gives no random numbers: error {}.", errno);
    }
    return number;
  }
};

}  // namespace

Seconds Runtime::wall_time() {
  return std::chrono::system_clock::now().time_since_epoch();
}

std::shared_ptr<Runtime> system_runtime() {
  return std::make_shared<SystemRuntime>();
}

Deadline::Deadline(CallOptions options, std::shared_ptr<Runtime> runtime)
    : options_(std::move(options)), runtime_(std::move(runtime)), start_(runtime_->now()) {
  if (options_.timeout && !(options_.timeout->count() >= 0)) {
    fail<std::invalid_argument>("timeout must be zero or more, not {}", options_.timeout->count());
  }
}

void Deadline::check(std::string_view doing) const {
  if (options_.on_progress && std::this_thread::get_id() == caller_) {
    options_.on_progress(share_done_);
  }
  if (options_.stop.stop_requested()) fail<TimeoutError>("stopped while {}", doing);
  if (options_.timeout && remaining() <= Seconds(0)) {
    fail<TimeoutError>("timed out after {:g} s while {}. Try again, or allow more time.",
                       options_.timeout->count(), doing);
  }
}

void Deadline::report(std::string_view doing, double share_done) const {
  if (std::this_thread::get_id() == caller_) share_done_ = share_done;
  check(doing);
}

void Deadline::report_retry(std::string_view failure) const {
  if (options_.on_retry && std::this_thread::get_id() == caller_) options_.on_retry(failure);
}

void Deadline::sleep(Seconds duration, std::string_view doing) const {
  const Seconds end = runtime_->now() + duration;
  const Seconds slice = options_.stop.stop_possible() ? kStoppableSleepSlice : kSleepSlice;
  for (Seconds left = duration; left > Seconds(0); left = end - runtime_->now()) {
    check(doing);
    runtime_->sleep(std::min({left, slice, remaining()}));
  }
}

Deadline Deadline::for_waiting() const {
  return options_.timeout ? *this : within(kLongestWait);
}

Deadline Deadline::within(Seconds longest) const {
  Deadline bounded = *this;
  if (!options_.timeout || longest < remaining()) {
    bounded.options_.timeout = longest;
    bounded.start_ = runtime_->now();
  }
  return bounded;
}

Deadline Deadline::afterwards(Seconds timeout) const {
  return Deadline({.timeout = timeout}, runtime_);
}

Deadline Deadline::stopped_by(std::stop_token stop) const {
  Deadline other({.timeout = options_.timeout, .stop = std::move(stop)}, runtime_);
  other.start_ = start_;
  return other;
}

Seconds Deadline::remaining() const {
  if (!options_.timeout) return Seconds(std::numeric_limits<double>::infinity());
  return std::max(Seconds(0), start_ + *options_.timeout - runtime_->now());
}

}  // namespace sparsesync
