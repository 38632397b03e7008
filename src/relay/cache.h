#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "base/transfers.h"
#include "relay/object_source.h"
#include "sparsesync/store.h"

namespace sparsesync {

using Warn = std::function<void(std::string_view)>;

// Whether a relay has used the folder, and none does now.
[[nodiscard]] bool is_abandoned_cache(const fs::path& folder);

// A relay's folder: copies of upstream's objects, each fetched once and verified. Any thread may
// call.
class Cache {
 public:
  using Arrival = std::shared_future<std::optional<HeldObject>>;

  // Throws ConflictError if the folder holds anything but a relay's objects, or is in use.
  Cache(const fs::path& folder, std::shared_ptr<Store> upstream, Warn warn);

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  [[nodiscard]] Store& local() const { return *local_; }
  [[nodiscard]] Store& upstream() const { return *upstream_; }

  // A copy that turns out to be damaged is removed.
  std::optional<HeldObject> find(const std::string& key);
  // Callers that ask at the same time share one request, which goes on if they leave.
  Arrival fetch(const std::string& key);
  // Absent if upstream lacks it. The request is made on this thread.
  std::optional<HeldObject> fetch_now(const std::string& key, const Deadline& deadline);

  void remove(const std::string& key);
  // Has every copy verified again before it is next used.
  void distrust();
  void clear();
  // Grows whenever a copy that was relied on may be gone.
  [[nodiscard]] std::uint64_t losses() const { return losses_; }

  // Whether the last word from upstream was a failure.
  [[nodiscard]] bool is_cut_off() const { return is_cut_off_; }
  void note_contact();
  void note_failure(std::string_view why);

  std::vector<Metric> metrics();

 private:
  HeldObject admit(const std::string& key, Buffer bytes, std::uint64_t generation);
  void renew_claim();

  const fs::path folder_;
  std::mutex claiming_;
  File marker_;  // Locked, so that no other relay takes the folder.
  const std::shared_ptr<Store> local_;
  const std::shared_ptr<Store> upstream_;
  const Warn warn_;
  std::atomic<bool> is_cut_off_ = false;
  std::atomic<bool> cannot_write_ = false;
  std::atomic<std::uint64_t> fetched_bytes_ = 0;
  std::atomic<std::uint64_t> losses_ = 0;
  std::mutex verifying_;  // One object at a time is read into memory.
  std::shared_mutex clearing_;
  std::atomic<std::uint64_t> generation_ = 0;  // Counts the calls of clear().
  std::mutex mutex_;
  std::map<std::string, std::string> verified_tags_;
  // Those in the folder are the relay's own.
  std::map<std::string, HeldObject> upstream_anchor_records_;
  std::map<std::string, Arrival> arrivals_;
  Transfers transfers_;  // Last, so that its threads end before what they use.
};

}  // namespace sparsesync
