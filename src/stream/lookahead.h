#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>

#include "base/transfers.h"
#include "sparsesync/store.h"
#include "stream/records.h"

namespace sparsesync {

// Fetches the next version's buckets as they appear, while the trainer is still encoding. They are
// only a guess until a manifest names them, so no failure here is an error.
class Lookahead {
 public:
  // Fetches and keeps a bucket, on any thread. False if it is not there.
  using Take = std::function<bool(const Attempt&, const std::string& key, const Deadline&)>;
  // Is told how many buckets have come so far, and returns whether it has more to do.
  using Meanwhile = std::function<bool(std::size_t buckets)>;

  // It does nothing on a store without parallel transfers. It keeps the timeout of `deadline`.
  Lookahead(Store& store, const Manifest& tip, Take take, const Deadline& deadline);
  ~Lookahead() { stop_waiting_.request_stop(); }

  [[nodiscard]] const Attempt& attempt() const { return attempt_; }

  // As await_version for the next version, with the calling thread free for `meanwhile`.
  void await(Seconds longest, const Meanwhile& meanwhile, const Deadline& deadline);
  // Starts no more downloads, and lets those under way finish, so that none is made twice.
  void settle(const Deadline& deadline);

 private:
  void want(std::size_t number);
  void obtain(std::size_t number, const Deadline& lane);
  bool take(std::size_t number, const std::string& key, const Deadline& lane);

  Store& store_;
  const Attempt attempt_;
  const Take take_;
  const int lanes_;
  std::stop_source stop_waiting_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t farthest_ = 0;  // The last bucket that is wanted.
  std::size_t started_ = 0;
  std::size_t taking_ = 0;
  std::size_t arrived_in_a_row_ = 0;
  std::set<std::size_t> arrived_early_;
  Transfers transfers_;  // Last, so that its threads end before what they use.
};

}  // namespace sparsesync
