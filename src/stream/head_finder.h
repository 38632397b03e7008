#pragma once

#include <optional>

#include "format/records.h"
#include "stream/object_reader.h"

namespace sparsesync {

// Finds a stream's newest version by asking for manifests. Within one history it never goes back.
class HeadFinder {
 public:
  // The reader must outlive this.
  explicit HeadFinder(ObjectReader& objects) : objects_(objects) {}

  // Null if there is no stream.
  // Given `expected`, even an empty one, it asks at once for the rest of requests_for_next().
  ManifestPtr find(std::optional<ObjectReader::Answers> expected, const Deadline& deadline);

  // The last one that was found or set. Null before the first.
  [[nodiscard]] const ManifestPtr& head() const { return head_; }
  void set_head(ManifestPtr head) { head_ = std::move(head); }

 private:
  struct Found {
    std::uint64_t version = 0;
    Buffer frame;
  };

  std::optional<Found> probe(std::uint64_t version, const Deadline& deadline);
  std::optional<Found> probe_hint(std::uint64_t least, const Deadline& deadline);
  Found last_after(Found found, bool may_use_hint, const Deadline& deadline);
  [[nodiscard]] ManifestPtr parse(const Found& found) const;
  bool is_lagging(const Manifest& newest, Seconds now);

  ObjectReader& objects_;
  ManifestPtr head_;
  int lagging_looks_ = 0;
  Seconds lags_since_{0};
};

// All that a worker in step needs to know of the next version.
std::vector<ObjectReader::Request> requests_for_next(const Manifest& head);

// Empty if it is absent or damaged, since it is only a hint.
Index read_index(ObjectReader& objects, const Deadline& deadline);

}  // namespace sparsesync
