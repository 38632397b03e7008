#pragma once

#include <memory>
#include <optional>

#include "maintain/maintenance.h"
#include "publish/pending_version.h"
#include "publish/plan.h"
#include "sparsesync/publisher.h"
#include "stream/writer.h"

namespace sparsesync {

// Gets versions into the stream. Each rank uploads its own buckets, and the leader alone writes the
// records. One thread at a time may call.
class Committer {
 public:
  // Throws StoreError unless every rank sees the leader's store.
  Committer(std::shared_ptr<Store> store, std::shared_ptr<const Source> base,
            const PublisherOptions& options, GroupCall& call);

  // The newest version, after any commit that was in doubt. Null while the stream is empty.
  ManifestPtr settled_tip(GroupCall& call);
  std::shared_ptr<const Schema> schema(const Manifest& manifest, const Deadline& deadline);
  TensorDigests tip_digests(const Deadline& deadline);
  // Those of the tip. Empty if they are damaged, which a full version may be meant to mend.
  SideFiles side_files(const Deadline& deadline);

  // Starts to upload a delta from the tip that is still to be encoded, and returns where its
  // buckets go. `deadline` is the upload's.
  KeptBucketSink start_early_upload(const Deadline& deadline, GroupCall& call);
  // Removes what has been uploaded of a version that is not committed.
  void drop_upload() { upload_.reset(); }

  // Uploads what is left, commits the version, and then sees to anchors and retention.
  Report commit(const PendingVersion& version, GroupCall& call);

  // A full version that fails makes each later one full, until one is committed.
  void owe_full_version() { owes_full_version_ = true; }
  [[nodiscard]] bool owes_full_version() const { return owes_full_version_; }
  // Whether the next version should bring its weights. Any thread may call this one.
  [[nodiscard]] bool wants_anchor() const { return maintenance_.wants_anchor(); }

 private:
  [[nodiscard]] std::uint64_t next_version() const { return tip_ ? tip_->version + 1 : 0; }
  void share_tip(GroupCall& call);
  void start_upload(bool is_delta, const Deadline& deadline, GroupCall& call);
  std::optional<Report> try_to_commit(const PendingVersion& version, GroupCall& call);
  EncodeResult upload(PublishPlan plan, const PendingVersion& version, GroupCall& call);
  std::optional<EncodeResult> upload_rebased(const PendingVersion& version,
                                             bool starts_from_weights, GroupCall& call);
  Manifest finish_upload(const PendingVersion& version, const EncodeResult& encoded,
                         const Schema& tensors, const Deadline& deadline);
  std::optional<MetaRef> upload_owed_files(bool starts_afresh, const Deadline& deadline);
  void maintain(const PendingVersion& version, Report& report, GroupCall& call);

  const PublisherOptions& options_;
  StreamClient client_;
  StreamReader& reader_ = client_.reader();
  Maintenance maintenance_;
  std::optional<StreamWriter> writer_;  // Only on the leader.
  ManifestPtr tip_;
  std::optional<Upload> upload_;
  bool has_uncommitted_upload_ = false;  // The last one that was started.
  // These outlast a version that fails, so that the next one brings them.
  SideFiles owed_side_files_;
  bool owes_full_version_ = false;
};

}  // namespace sparsesync
