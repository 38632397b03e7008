#pragma once

#include <exception>
#include <map>
#include <set>
#include <utility>

#include "base/fail.h"
#include "stream/planner.h"
#include "stream/reader.h"

namespace sparsesync {

// A stream as the planner sees it: whatever turns out to be missing or damaged is left out.
class StoredHistory final : public History {
 public:
  // `live` and `base` may be null.
  StoredHistory(StreamReader& reader, std::shared_ptr<const Schema> schema, const Manifest& target,
                const TensorDigests* live, const LocalCopy* base, CallContext& context);

  VersionInfo at(std::uint64_t version) override;
  std::optional<std::uint64_t> anchor_bytes(std::uint64_t version) override;
  TensorDigests base_digests(const std::vector<std::size_t>& tensors) override;

  // Looks for anchors that the index does not list. False if it does so already.
  bool search_harder() { return !std::exchange(probes_anchors_, true); }
  [[nodiscard]] std::optional<DataRef> anchor(std::uint64_t version);

  // Runs `read`. If that finds an object missing or damaged, the attempt is left out from then on.
  template <typename Read>
  bool tolerate(const std::optional<Attempt>& attempt, Read read) {
    const std::exception_ptr fault = catch_damage(read);
    if (!fault) return true;
    if (!first_fault_) first_fault_ = fault;
    if (attempt) unusable_.insert(*attempt);
    return false;
  }
  void rethrow_any_fault() const;

 private:
  ManifestPtr manifest(std::uint64_t version);
  const Table* table(const Manifest& manifest, const DataRef& data);
  bool is_listed(std::uint64_t version);

  StreamReader& reader_;
  std::shared_ptr<const Schema> schema_;
  MetaRef schema_ref_;
  const TensorDigests* live_;
  const LocalCopy* base_;
  CallContext& context_;
  std::optional<std::set<std::uint64_t>> listed_anchors_;
  bool probes_anchors_ = false;
  std::map<std::uint64_t, std::optional<DataRef>> side_anchors_;
  // The reader keeps the records that are sound.
  std::set<std::uint64_t> lost_manifests_;
  std::set<Attempt> lost_tables_;
  std::set<Attempt> unusable_;  // Their table or a bucket is lost.
  std::exception_ptr first_fault_;
};

}  // namespace sparsesync
