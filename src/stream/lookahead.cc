#include "stream/lookahead.h"

#include "base/waiting.h"
#include "stream/await.h"
#include "stream/keys.h"

namespace sparsesync {
namespace {

constexpr Seconds kWaitSlice{5};
constexpr Seconds kPauseAfterMiss{0.1};
constexpr Seconds kPauseAfterFailure{1};

}  // namespace

Lookahead::Lookahead(Store& store, const Manifest& tip, Take take, const Deadline& deadline)
    : store_(store),
      attempt_(expected_attempt(tip)),
      take_(std::move(take)),
      lanes_(store.parallel_transfers()),
      transfers_(lanes_ > 0 ? lanes_ + 1 : 0, deadline) {
  if (lanes_ > 0) want(0);
}

void Lookahead::want(std::size_t number) {
  const std::lock_guard lock(mutex_);
  farthest_ = std::max(farthest_, number);
  const std::size_t last =
      std::min(farthest_, arrived_in_a_row_ + static_cast<std::size_t>(lanes_));
  for (; started_ <= last; ++started_) {
    transfers_.add([this, next = started_](const Deadline& lane) { obtain(next, lane); });
  }
}

// What it throws ends the looking ahead: its own stop, or a bucket that is damaged.
void Lookahead::obtain(std::size_t number, const Deadline& lane) {
  const std::string key = keys::bucket(attempt_, 0, number);
  const Deadline waiting = lane.stopped_by(stop_waiting_.get_token());
  while (true) {
    waiting.check("looking ahead");
    try {
      const Seconds start = lane.runtime().now();
      store_.wait_for(key, kWaitSlice, waiting.for_waiting());
      // A wait that ends early has mostly found its bucket, so the next one's wait can begin.
      const bool is_likely = lane.runtime().now() - start < kWaitSlice;
      if (is_likely) want(number + 1);
      if (is_likely && take(number, key, lane)) return want(number + 1);
      if (is_likely) waiting.sleep(kPauseAfterMiss, "looking ahead");
    } catch (const StoreError&) {
      waiting.sleep(kPauseAfterFailure, "looking ahead");
    }
  }
}

bool Lookahead::take(std::size_t number, const std::string& key, const Deadline& lane) {
  std::unique_lock lock(mutex_);
  if (stop_waiting_.stop_requested()) return false;
  ++taking_;
  lock.unlock();
  const auto end = [&](bool has_arrived) {
    lock.lock();
    --taking_;
    if (has_arrived) arrived_early_.insert(number);
    while (arrived_early_.erase(arrived_in_a_row_) != 0) ++arrived_in_a_row_;
    changed_.notify_all();
    return has_arrived;
  };
  try {
    return end(take_(attempt_, key, lane.for_waiting()));
  } catch (...) {
    end(false);
    throw;
  }
}

void Lookahead::await(Seconds longest, const Meanwhile& meanwhile, const Deadline& deadline) {
  if (lanes_ <= 0) return await_version(store_, attempt_.version, longest, deadline);
  bool has_ended = false;
  const auto end = [&] {
    const std::lock_guard lock(mutex_);
    has_ended = true;
    changed_.notify_all();
  };
  Transfers waiter(1, deadline);
  waiter.add([&](const Deadline& lane) {
    try {
      await_version(store_, attempt_.version, longest, lane);
    } catch (...) {
      end();
      throw;
    }
    end();
  });
  const std::string doing = "waiting for version " + std::to_string(attempt_.version);
  std::unique_lock lock(mutex_);
  bool has_more = false;
  for (std::size_t seen = 0; waiter.has_lanes();) {
    const auto has_news = [&] { return has_ended || has_more || arrived_in_a_row_ > seen; };
    wait_until(changed_, lock, has_news, deadline, doing);
    if (has_ended) break;
    seen = arrived_in_a_row_;
    lock.unlock();
    has_more = meanwhile(seen);
    lock.lock();
  }
  lock.unlock();
  waiter.wait(1, deadline, doing);
}

void Lookahead::settle(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  stop_waiting_.request_stop();
  wait_until(
      changed_, lock, [&] { return taking_ == 0; }, deadline, "downloading");
}

}  // namespace sparsesync
