#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "base/bus_meter.h"
#include "delta/contribution.h"
#include "delta/edition.h"
#include "sparsesync/publisher.h"
#include "stream/joint_writer.h"
#include "stream/retention.h"

namespace sparsesync {

// A delta that is encoded, and waits to be uploaded.
struct EncodedDelta {
  Encoded encoded;
  std::vector<SharedBytes> buckets;
  std::unique_ptr<Upload> upload;  // Of all the buckets, if it began during the encoding.
};

// One version on its way. It has the delta, the weights, or both.
struct Shipment {
  std::optional<EncodedDelta> delta;
  // Holds the version's weights, and stays still until the shipment ends.
  std::shared_ptr<Edition> edition;
  std::shared_ptr<const Division> division;  // Of the edition, in a group.
  VersionKind kind = VersionKind::kDelta;    // A delta that has nothing to lead from is an anchor.
  std::string metadata = "{}";
  SideFiles side_files;
  Seconds encode_time{0};
  DeviceUse device_use;  // Before it was sent.
  std::string warning;
};

// The half of a Publisher that talks to the store. One thread at a time may call, and calls that
// take a Work are collective.
class Sender {
 public:
  Sender(std::shared_ptr<Store> store, const PublisherOptions& options, Work& work);

  // The newest version, after any commit that was in doubt. Null while the stream is empty.
  ManifestPtr tip(Work& work);
  std::shared_ptr<const Schema> schema(const Manifest& manifest, const Deadline& deadline);

  // For the version after the tip.
  std::unique_ptr<Upload> start_upload(bool is_delta, const Deadline& deadline, Work& work);
  // Commits the version, and then sees to anchors and retention.
  Report send(Shipment& shipment, Work& work);

  // Whether the next shipment should bring its weights. Any thread may call.
  [[nodiscard]] bool wants_anchor() const { return wants_anchor_; }

 private:
  std::optional<Report> try_to_commit(Shipment& shipment, Work& work);
  std::optional<Encoded> upload_difference(const Shipment& shipment,
                                           std::unique_ptr<Upload>& upload, Work& work);
  Encoded upload_rebuilt(const Shipment& shipment, const TensorDigests* live, Upload& upload,
                         Work& work);
  Encoded upload_encoded(const Shipment& shipment, const Layout* old,
                         const TensorDigests* old_digests, Upload& upload, Work& work) const;
  std::optional<MetaRef> upload_owed_files(bool starts_afresh, const Deadline& deadline);
  void look_after_stream(const Shipment& shipment, Report& report, Work& work);

  const PublisherOptions& options_;
  Courier courier_;
  JointWriter writer_;
  // Outlasts a version that fails, so that the next one brings them.
  SideFiles owed_side_files_;
  KnownAnchors known_anchors_;
  std::atomic<bool> wants_anchor_ = false;
};

}  // namespace sparsesync
