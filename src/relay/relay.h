#pragma once

#include <thread>

#include "relay/relay_maintenance.h"
#include "stream/bucket_prefetcher.h"

namespace sparsesync {

// Serves another store's stream from a folder. One thread follows upstream, and one
// maintains the folder.
class Relay final : public ObjectSource {
 public:
  // `warn` is called from any thread.
  Relay(const fs::path& folder, std::shared_ptr<Store> upstream, const RelayOptions& options,
        Warn warn);

  Lookup open(const std::string& key, const Deadline& deadline) override;
  void wait_for(const std::string& key, Seconds longest, const Deadline& deadline) override;
  std::vector<Metric> metrics() override;
  std::vector<WorkerState> workers() override;

 private:
  void resume();
  void follow_upstream(const Deadline& deadline);
  bool take_next(const Deadline& deadline);
  void find_head(const Deadline& deadline);
  bool descends_from(const Manifest& head, const Manifest& known, const Deadline& deadline);
  void announce(ManifestPtr head, const Deadline& deadline);
  void keep_folder(const Deadline& deadline);
  std::jthread start(void (Relay::*loop)(const Deadline&));

  const Warn warn_;
  Cache cache_;
  const std::shared_ptr<RelayStore> view_;
  StreamReader upstream_;
  bool lacks_stream_ = false;
  RelayMaintenance maintenance_;
  std::optional<BucketPrefetcher> prefetcher_;
  std::jthread follower_;
  std::jthread maintainer_;
};

}  // namespace sparsesync
