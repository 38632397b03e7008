#pragma once

#include "relay/site_view.h"
#include "stream/retention.h"

namespace sparsesync {

struct KeeperOptions {
  std::optional<fs::path> base;
  std::uint64_t keep = 64;
  int threads = 1;
};

// Keeps a relay's folder able to serve the newest version alone, and of bounded size: it fetches
// ahead, builds anchors and removes old versions.
class Keeper {
 public:
  Keeper(std::shared_ptr<SiteView> view, Cache& cache, const KeeperOptions& options, Warn warn);

  // Throws what keeps it from that. It may be called again.
  void look_after(const ManifestPtr& head, const Deadline& deadline);

  [[nodiscard]] std::uint64_t anchors_built() const { return anchors_built_; }

 private:
  bool fetch_ahead(const ManifestPtr& head, const Deadline& deadline);
  bool find_start(const ManifestPtr& head, const Deadline& deadline);
  void fetch_payload(const Manifest& manifest, const PayloadRef& payload, const Deadline& deadline);
  void fetch_side_files(const Manifest& manifest, const Deadline& deadline);
  void fetch_all(const std::vector<std::string>& keys, const Deadline& deadline);
  bool is_due(const Manifest& head, const Deadline& deadline);
  bool can_build(const Manifest& head, const Deadline& deadline);
  void build_anchor(const ManifestPtr& head, const Deadline& deadline);
  void cover(std::uint64_t start, ManifestPtr whole, const Deadline& deadline);
  void trim(const Manifest& head, const Deadline& deadline);
  void remove_uncovered(const Manifest& head, const Deadline& deadline);

  const std::shared_ptr<SiteView> view_;
  Cache& cache_;
  const KeeperOptions options_;
  const Warn warn_;
  Courier courier_;
  StreamReader& reader_;
  std::optional<std::uint64_t> stream_;
  KnownAnchors known_anchors_;
  bool has_usable_base_ = false;
  bool has_told_of_base_ = false;
  std::atomic<std::uint64_t> anchors_built_ = 0;
};

}  // namespace sparsesync
