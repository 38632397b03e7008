#pragma once

#include "maintain/compactor.h"
#include "maintain/retention.h"
#include "relay/relay_store.h"

namespace sparsesync {

struct RelayOptions {
  std::optional<fs::path> base;
  std::uint64_t keep = 64;
  int threads = 1;
};

// Keeps a relay's folder able to serve the newest version alone, and of bounded size: it fetches
// ahead, builds anchors and spans, and removes old versions.
class RelayMaintenance {
 public:
  RelayMaintenance(std::shared_ptr<RelayStore> view, Cache& cache, const RelayOptions& options,
                   Warn warn);

  // Throws what keeps it from that. It may be called again.
  void look_after(const ManifestPtr& head, const Deadline& deadline);

  [[nodiscard]] std::uint64_t anchors_built() const { return anchors_built_; }
  [[nodiscard]] std::uint64_t spans_built() const { return spans_built_; }

 private:
  bool fetch_ahead(const ManifestPtr& head, const Deadline& deadline);
  bool find_start(const ManifestPtr& head, const Deadline& deadline);
  void fetch_data(const Manifest& manifest, const DataRef& data, const Deadline& deadline);
  void fetch_side_files(const Manifest& manifest, const Deadline& deadline);
  void fetch_all(const std::vector<std::string>& keys, const Deadline& deadline);
  bool is_due(const Manifest& head, const Deadline& deadline);
  bool can_build(const Manifest& head, const Deadline& deadline);
  void build_anchor(const ManifestPtr& head, const Deadline& deadline);
  void cover(std::uint64_t start, ManifestPtr whole, const Deadline& deadline);
  void build_spans(const Deadline& deadline);
  void trim(const Manifest& head, const Deadline& deadline);
  void remove_uncovered(const Manifest& head, const Deadline& deadline);

  const std::shared_ptr<RelayStore> view_;
  Cache& cache_;
  const RelayOptions options_;
  const Warn warn_;
  StreamClient client_;
  StreamReader& reader_;
  StreamClient
      folder_client_;  // Spans are built from what is here, so that they cost the link nothing.
  Compactor compactor_;
  bool has_told_of_spans_ = false;
  std::optional<std::uint64_t> stream_;
  KnownAnchors known_anchors_;
  bool has_usable_base_ = false;
  bool has_told_of_base_ = false;
  std::atomic<std::uint64_t> anchors_built_ = 0;
  std::atomic<std::uint64_t> spans_built_ = 0;
};

}  // namespace sparsesync
