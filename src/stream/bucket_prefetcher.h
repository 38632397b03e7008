#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>

#include "base/transfers.h"
#include "format/records.h"
#include "sparsesync/store.h"

namespace sparsesync {

// Where buckets are kept that no table names yet.
class EarlyBuckets {
 public:
  virtual ~EarlyBuckets() = default;
  // Fetches and keeps a bucket, on any thread. False if it is not there.
  virtual bool fetch_early(const Attempt& attempt, const std::string& key,
                           const Deadline& deadline) = 0;
};

// Fetches the next version's buckets as they appear, while the trainer is still encoding. They are
// only a guess until a manifest names them, so no failure here is an error.
class BucketPrefetcher {
 public:
  // It does nothing on a store without parallel transfers. It keeps the timeout of `deadline`.
  BucketPrefetcher(Store& store, const Manifest& tip, EarlyBuckets& kept, Seconds round_trip,
                   const Deadline& deadline);
  ~BucketPrefetcher() { stop_waiting_.request_stop(); }

  [[nodiscard]] const Attempt& attempt() const { return attempt_; }

  // Returns how many buckets have come in a row, as soon as that is `least` or more. It returns
  // nothing once await_version would return for the next version. Until then, further calls go on
  // with the same wait, and their `longest` does not count. `last_step` ends that wait, on its
  // thread.
  std::optional<std::size_t> await_buckets(std::size_t least, Seconds longest,
                                           const Transfers::Task& last_step,
                                           const Deadline& deadline);
  // Starts no more downloads, and lets those under way finish, so that none is made twice.
  void stop_fetching(const Deadline& deadline);

 private:
  void start_version_wait(Seconds longest, const Transfers::Task& last_step,
                          const Deadline& deadline);
  void want(std::size_t number);
  void obtain(std::size_t number, const Deadline& lane);
  bool take(std::size_t number, const std::string& key, const Deadline& lane);

  Store& store_;
  const Attempt attempt_;
  EarlyBuckets& kept_;
  const Seconds round_trip_;
  const int lanes_;
  const std::size_t
      likely_last_;  // Once the first bucket has come, it waits for all up to this one.
  std::stop_source stop_waiting_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t farthest_ = 0;  // The last bucket that is wanted.
  std::size_t started_ = 0;
  std::size_t taking_ = 0;
  std::size_t arrived_in_a_row_ = 0;
  std::set<std::size_t> arrived_early_;
  bool has_wait_ended_ = false;
  // Last, so that their threads end before what they use.
  Transfers transfers_;
  std::optional<Transfers> version_wait_;
};

}  // namespace sparsesync
