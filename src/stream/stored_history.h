#pragma once

#include <exception>
#include <map>
#include <set>
#include <utility>

#include "base/fail.h"
#include "stream/planner.h"
#include "stream/reader.h"

namespace sparsesync {

struct FetchRequest {
  ManifestPtr target;
  std::vector<std::size_t> tensors;
  const TensorDigests* live = nullptr;  // Null if nothing may start from the live weights.
  const TensorMap* share =
      nullptr;  // The live weights, if only what they hold of each tensor is wanted.
  bool has_partial_digests = false;  // Of `share`, as in LiveOptions.
  bool may_use_base = true;
  bool whole_buckets = false;  // Slower, but it pins damage on an object.
  // Returns before the buckets are there. A bucket that is lost is then not worked around.
  bool is_pipelined = false;
  std::optional<std::uint64_t>
      likely_start;  // The version that the live weights are thought to hold.
};

// A stream as the planner sees it: whatever turns out to be missing or damaged is left out.
class StoredHistory final : public History {
 public:
  // `base` may be null. The request must outlive this.
  StoredHistory(StreamReader& reader, std::shared_ptr<const Schema> schema,
                const FetchRequest& request, const LocalCopy* base, CallContext& context);

  PlannedVersion at(std::uint64_t version) override;
  const TensorDigests* live_digests_at(std::uint64_t version, const PlannedVersion& info) override;
  std::optional<std::uint64_t> anchor_bytes(std::uint64_t version) override;
  [[nodiscard]] bool has_base() const override { return base_ != nullptr; }
  TensorDigests base_digests(const std::vector<std::size_t>& tensors) override;

  // The live weights may be just the request's share. A span is cut like the delta at its end.
  bool suits_live(std::uint64_t version) override;
  std::optional<Shortcuts> shortcuts() override;
  Path find_lost(const Path& path) override;
  void expect_walk_from(std::uint64_t version) override;

  // Of an edge of a plan.
  [[nodiscard]] DataRef data_of(const Edge& edge);
  // The digests of just that share. Null unless it fits the version's cuts.
  const TensorDigests* partial_digests(std::uint64_t version);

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
  void note_lost_record(const std::exception_ptr& fault);
  bool is_near();
  void read_spans();
  bool is_usable(const DataRef& span);
  const std::set<std::uint64_t>& listed_anchors();
  bool is_base(const Manifest& manifest);
  ManifestPtr manifest(std::uint64_t version);
  const Table* table(const Manifest& manifest, const DataRef& data);

  StreamReader& reader_;
  std::shared_ptr<const Schema> schema_;
  const FetchRequest& request_;
  std::vector<std::size_t> split_;  // The requested tensors that the share has only a part of.
  std::map<std::uint64_t, std::optional<TensorDigests>> partial_digests_;

  std::uint64_t oldest_read_ = UINT64_MAX;
  const LocalCopy* base_;
  TensorDigests base_digests_;  // kNoDigest where it has not been read.
  CallContext& context_;
  std::optional<std::set<std::uint64_t>> listed_anchors_;
  bool probes_anchors_ = false;
  bool has_read_spans_ = false;
  std::map<std::pair<std::uint64_t, std::uint64_t>, DataRef> spans_;  // By their two versions.
  std::map<std::uint64_t, std::optional<DataRef>> side_anchors_;
  // The reader keeps the records that are sound.
  std::map<std::uint64_t, std::exception_ptr> lost_manifests_;
  std::map<Attempt, std::exception_ptr> lost_tables_;
  std::set<Attempt> unusable_;  // Their table or a bucket is lost.
  std::exception_ptr first_fault_;
  bool is_on_guessed_path_ = false;  // A record that is lost there explains nothing.
};

}  // namespace sparsesync
