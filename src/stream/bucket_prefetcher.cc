#include "stream/bucket_prefetcher.h"

#include "base/scope_exit.h"
#include "base/waiting.h"
#include "format/bucket.h"
#include "format/keys.h"
#include "stream/await.h"

namespace sparsesync {
namespace {

constexpr Seconds kWaitSlice{5};
constexpr Seconds kPauseAfterMiss{0.1};
constexpr Seconds kPauseAfterFailure{1};

// From far away, buckets appear faster than one wait can follow another. The next delta is likely
// to be about as large as the last.
int likely_buckets(const Store& store, const Manifest& tip, Seconds round_trip) {
  if (round_trip <= kNearRoundTrip || store.parallel_transfers() == 0) return 0;
  return static_cast<int>(
      std::min<std::uint64_t>(tip.data.bytes / kFirstBucketBytes, store.parallel_small_reads()));
}

}  // namespace

BucketPrefetcher::BucketPrefetcher(Store& store, const Manifest& tip, EarlyBuckets& kept,
                                   Seconds round_trip, const Deadline& deadline)
    : store_(store),
      attempt_(expected_attempt(tip)),
      kept_(kept),
      round_trip_(round_trip),
      lanes_(std::max(store.parallel_transfers(), likely_buckets(store, tip, round_trip))),
      likely_last_(static_cast<std::size_t>(likely_buckets(store, tip, round_trip))),
      transfers_(lanes_ > 0 ? lanes_ + 1 : 0, deadline) {
  if (lanes_ > 0) want(0);
}

void BucketPrefetcher::want(std::size_t number) {
  const std::lock_guard lock(mutex_);
  farthest_ = std::max(farthest_, number);
  const std::size_t last =
      std::min(farthest_, arrived_in_a_row_ + static_cast<std::size_t>(lanes_));
  for (; started_ <= last; ++started_) {
    transfers_.add([this, next = started_](const Deadline& lane) { obtain(next, lane); });
  }
}

// What it throws ends the looking ahead: its own stop, or a bucket that is damaged.
void BucketPrefetcher::obtain(std::size_t number, const Deadline& lane) {
  const std::string key = keys::bucket(attempt_, 0, number);
  const Deadline waiting = lane.stopped_by(stop_waiting_.get_token());
  while (true) {
    waiting.check("looking ahead");
    try {
      const Seconds start = lane.runtime().now();
      store_.wait_for(key, kWaitSlice, waiting.for_waiting());
      // A wait that ends early has mostly found its bucket, so the next one's wait can begin.
      const bool is_likely = lane.runtime().now() - start < kWaitSlice;
      if (is_likely) want(std::max(number + 1, likely_last_));
      if (is_likely && take(number, key, lane)) return want(number + 1);
      if (is_likely) waiting.sleep(kPauseAfterMiss, "looking ahead");
    } catch (const StoreError&) {
      waiting.sleep(kPauseAfterFailure, "looking ahead");
    }
  }
}

bool BucketPrefetcher::take(std::size_t number, const std::string& key, const Deadline& lane) {
  std::unique_lock lock(mutex_);
  if (stop_waiting_.stop_requested()) return false;
  ++taking_;
  lock.unlock();
  bool has_arrived = false;
  const ScopeExit announces([&] {
    lock.lock();
    --taking_;
    if (has_arrived) arrived_early_.insert(number);
    while (arrived_early_.erase(arrived_in_a_row_) != 0) ++arrived_in_a_row_;
    changed_.notify_all();
  });
  has_arrived = kept_.fetch_early(attempt_, key, lane.for_waiting());
  return has_arrived;
}

void BucketPrefetcher::start_version_wait(Seconds longest, const Transfers::Task& last_step,
                                          const Deadline& deadline) {
  has_wait_ended_ = false;
  version_wait_.emplace(std::min(lanes_, 1), deadline)
      .add([this, longest, last_step](const Deadline& lane) {
        const ScopeExit announces([&] {
          const std::lock_guard lock(mutex_);
          has_wait_ended_ = true;
          changed_.notify_all();
        });
        await_version(store_, attempt_.version, longest, lane, round_trip_);
        last_step(lane);
      });
}

std::optional<std::size_t> BucketPrefetcher::await_buckets(std::size_t least, Seconds longest,
                                                           const Transfers::Task& last_step,
                                                           const Deadline& deadline) {
  if (!version_wait_) start_version_wait(longest, last_step, deadline);
  const std::string doing = "waiting for version " + std::to_string(attempt_.version);
  if (version_wait_->has_lanes()) {
    std::unique_lock lock(mutex_);
    wait_until(
        changed_, lock, [&] { return has_wait_ended_ || arrived_in_a_row_ >= least; }, deadline,
        doing);
    if (!has_wait_ended_) return arrived_in_a_row_;
  }
  const ScopeExit ends([&] { version_wait_.reset(); });
  version_wait_->wait(1, deadline, doing);
  return std::nullopt;
}

void BucketPrefetcher::stop_fetching(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  stop_waiting_.request_stop();
  wait_until(
      changed_, lock, [&] { return taking_ == 0; }, deadline, "downloading");
}

}  // namespace sparsesync
