#pragma once

#include <condition_variable>
#include <mutex>
#include <set>

#include "format/records.h"
#include "relay/cache.h"
#include "stream/bucket_prefetcher.h"

namespace sparsesync {

// How far a relay's folder serves without upstream.
struct OfflineRange {
  std::uint64_t start = 0;  // The anchor that `whole` is rebuilt from.
  ManifestPtr whole;        // The newest version that can be rebuilt, if any can.
  std::uint64_t anchor_bytes = 0;
  bool is_stuck = false;  // The next version was tried, and needs upstream.

  // Whether the deltas that are missing cost less than an anchor from upstream.
  [[nodiscard]] bool is_near(const Manifest& head) const;
};

// The stream as a relay's workers see it: upstream's objects through the cache, with the relay's
// own anchors, spans, index and retention. Writes go to the folder. Any thread may call.
class RelayStore final : public Store, public EarlyBuckets {
 public:
  explicit RelayStore(Cache& cache) : cache_(cache) {}

  // For workers. It gives up on an object that is still on its way after `patience`.
  Lookup open(const std::string& key, Seconds patience, const Deadline& deadline);

  [[nodiscard]] std::string name() const override { return cache_.upstream().name(); }
  [[nodiscard]] int parallel_transfers() const override;
  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& deadline) override;
  void wait_for(const std::string& key, Seconds longest, const Deadline& deadline) override;
  void put(const std::string& key, Bytes content, const Deadline& deadline) override;
  bool create(const std::string& key, Bytes content, const Deadline& deadline) override;
  std::vector<ObjectInfo> list(const std::string& folder, const Deadline& deadline) override;
  void remove(const std::string& key, const Deadline& deadline) override;

  // The newest version that is known of, and the newest that workers are told of.
  [[nodiscard]] ManifestPtr head() const;
  [[nodiscard]] ManifestPtr announced() const;
  // Null if upstream has no stream. Its manifest must be in the cache.
  void set_head(ManifestPtr head);
  bool fetch_early(const Attempt& attempt, const std::string& key,
                   const Deadline& deadline) override;
  // Returns when head() is no longer `seen`, or after `longest`.
  void await_other_head(const ManifestPtr& seen, Seconds longest, const Deadline& deadline);

  [[nodiscard]] OfflineRange offline_range() const;
  void set_offline_range(OfflineRange offline_range);
  // After a loss, anything may have to come from upstream again.
  void forget_offline_range();
  // The payloads of older versions are gone for good.
  void raise_floor(const Manifest& head, std::uint64_t oldest);
  void set_upstream_anchors(std::vector<std::uint64_t> versions);

 private:
  [[nodiscard]] ManifestPtr announced_locked() const;
  HeldObject make_index(const Manifest& head, const Deadline& deadline);
  Lookup open_up_to(const ManifestPtr& head, const std::string& key, Seconds patience,
                    const Deadline& deadline);
  Lookup fetch(const std::string& key, Seconds patience, const Deadline& deadline);
  [[nodiscard]] bool is_spare_locked(const std::string& key) const;
  bool is_worth_fetching(const std::string& key);
  void await(const std::function<bool()>& is_ready, Seconds longest, const Deadline& deadline);

  Cache& cache_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool has_heard_ = false;
  ManifestPtr head_;
  std::set<std::string> early_;
  OfflineRange offline_range_;
  std::uint64_t floor_ = 0;
  std::vector<std::uint64_t> upstream_anchors_;
};

}  // namespace sparsesync
