#include "sync/sender.h"

#include "base/fail.h"
#include "delta/encoder.h"
#include "delta/twins.h"
#include "stream/anchors.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

// Each is lost to a commit that was already on its way, so few can follow one another.
constexpr int kCommitTries = 4;

Encoded without_buckets(const Edition& edition, std::optional<Hash128> from, Profile profile) {
  return {{profile, from, edition.digest(), edition.digests()}};
}

std::vector<Twin> twins_of(const Shipment& shipment, Work& work) {
  const Edition& edition = *shipment.edition;
  return work.team.is_alone() ? find_equal_twins(edition.layout(), edition.digests(), work)
                              : shipment.division->twins(edition.schema(), &edition.digests());
}

}  // namespace

Sender::Sender(std::shared_ptr<Store> store, const PublisherOptions& options, Work& work)
    : options_(options),
      courier_(std::move(store), options.base, options.snapshot_dir),
      writer_(courier_.reader(), options.resume, work) {}

ManifestPtr Sender::tip(Work& work) {
  writer_.settle(work);
  return writer_.tip();
}

std::shared_ptr<const Schema> Sender::schema(const Manifest& manifest, const Deadline& deadline) {
  return with_retries(deadline, [&](bool) { return courier_.reader().schema(manifest, deadline); });
}

std::unique_ptr<Upload> Sender::start_upload(bool is_delta, const Deadline& deadline, Work& work) {
  return std::make_unique<Upload>(courier_.reader().store(), writer_.start_attempt(is_delta, work),
                                  deadline, work.team.rank());
}

Report Sender::send(Shipment& shipment, Work& work) {
  const BusMeter meter;
  if (shipment.kind != VersionKind::kDelta && !shipment.side_files.empty())
    owed_side_files_.clear();
  for (const auto& [name, content] : shipment.side_files) owed_side_files_[name] = content;
  for (int tries = 0; tries < kCommitTries; ++tries) {
    std::optional<Report> report = try_to_commit(shipment, work);
    if (!report) continue;
    owed_side_files_.clear();
    try {
      work.team.together(work.deadline, [&] { look_after_stream(shipment, *report, work); });
    } catch (const Error& error) {
      report->warning = error.what();
    }
    if (report->warning.empty()) report->warning = shipment.warning;
    courier_.finish(report->version);
    shipment.device_use += meter.use();
    report->backend = shipment.device_use.backend();
    report->bus_bytes = shipment.device_use.bus_bytes;
    return *report;
  }
  fail<StoreError>("late commits keep taking the next version in {}. Publish again.",
                   quote(courier_.reader().store().name()));
}

std::optional<Report> Sender::try_to_commit(Shipment& shipment, Work& work) {
  const Deadline& deadline = work.deadline;
  const Seconds start = deadline.runtime().now();
  Store& store = courier_.reader().store();
  std::unique_ptr<Upload> upload = shipment.delta ? std::move(shipment.delta->upload) : nullptr;
  writer_.require_in_charge(work);
  const ManifestPtr tip = writer_.tip();
  Manifest manifest{.metadata = shipment.metadata, .kind = shipment.kind};
  std::optional<Encoded> encoded;
  const bool is_under_way = upload && upload->version() == writer_.next_version();
  if (!is_under_way) upload = start_upload(shipment.delta.has_value(), deadline, work);
  if (shipment.delta && tip && to_hex(shipment.delta->encoded.table.from.value()) == tip->digest) {
    for (const SharedBytes& bucket : shipment.delta->buckets) {
      if (!is_under_way) upload->add_bucket(bucket);
    }
    encoded = shipment.delta->encoded;
  } else if (!shipment.edition) {
    fail<StoreError>("this version was encoded against one that failed. Publish again.");
  } else if (shipment.kind == VersionKind::kBase) {
    encoded = without_buckets(*shipment.edition, std::nullopt, options_.profile);
  } else if (shipment.kind == VersionKind::kDelta && tip) {
    // The buckets that are on their way lead from other weights.
    if (is_under_way) upload = start_upload(false, deadline, work);
    encoded = upload_difference(shipment, upload, work);
  }
  if (!encoded) {
    manifest.kind = VersionKind::kAnchor;
    upload = start_upload(false, deadline, work);
    encoded = upload_encoded(shipment, nullptr, nullptr, *upload, work);
  }

  const bool is_delta = manifest.kind == VersionKind::kDelta;
  const std::shared_ptr<const Schema> old_schema = is_delta ? schema(*tip, deadline) : nullptr;
  const Schema& tensors = is_delta ? *old_schema : shipment.edition->schema();
  const auto finish = [&] {
    manifest.digest = to_hex(encoded->table.to);
    manifest.changed = encoded->changed;
    manifest.schema = is_delta ? tip->schema : upload_schema(store, tensors, deadline);
    manifest.side_files = upload_owed_files(shipment.kind != VersionKind::kDelta, deadline);
    manifest.payload = upload->finish(encoded->table, deadline);
    return manifest;
  };
  if (!writer_.commit(finish, tensors, *upload, work)) return std::nullopt;
  const Manifest& committed = *writer_.tip();
  return Report{
      .version = committed.version,
      .digest = committed.digest,
      .full = !is_delta,
      .changed = committed.changed,
      .elements = tensors.total_cells(),
      .bytes = committed.payload.bytes + committed.frame_bytes,
      .dense_bytes = tensors.dense_bytes(),
      .encode_seconds = shipment.encode_time.count(),
      .upload_seconds = (deadline.runtime().now() - start).count(),
  };
}

// Without the old weights at hand, it rebuilds them from the new ones, the base and the stream.
// Returns nothing if that cannot be done.
std::optional<Encoded> Sender::upload_difference(const Shipment& shipment,
                                                 std::unique_ptr<Upload>& upload, Work& work) {
  const Edition& edition = *shipment.edition;
  if (to_hex(edition.digest()) == writer_.tip()->digest) {
    return without_buckets(edition, edition.digest(), options_.profile);
  }
  std::optional<Encoded> encoded;
  const auto rebuild_from = [&](const TensorDigests* live) {
    try {
      catch_damage([&] {
        Encoded result;
        work.team.together(work.deadline,
                           [&] { result = upload_rebuilt(shipment, live, *upload, work); });
        encoded = std::move(result);
      });
    } catch (const MismatchError&) {
      // An anchor needs no old weights.
    }
  };
  rebuild_from(&edition.digests());
  if (encoded || work.team.is_alone()) return encoded;
  // A rank's own shards cannot start a replay of deltas that were split in another way.
  upload = start_upload(false, work.deadline, work);
  rebuild_from(nullptr);
  return encoded;
}

Encoded Sender::upload_rebuilt(const Shipment& shipment, const TensorDigests* live, Upload& upload,
                               Work& work) {
  const Edition& edition = *shipment.edition;
  const ManifestPtr tip = writer_.tip();
  if (*schema(*tip, work.deadline) != edition.schema())
    throw MismatchError("the shapes have changed");
  Chain chain = with_retries(work.deadline, [&](bool) {
    return courier_.fetch({tip, edition.layout().held(), live}, work).chain;
  });
  const TensorDigests old_digests = chain.digests;
  const ChainSource old_weights(std::move(chain), &edition.layout());
  const Layout old(old_weights, edition.schema());
  Encoded encoded = upload_encoded(shipment, &old, &old_digests, upload, work);
  require_digests(edition.schema(), old_digests, encoded.old_digests);
  return encoded;
}

Encoded Sender::upload_encoded(const Shipment& shipment, const Layout* old,
                               const TensorDigests* old_digests, Upload& upload, Work& work) const {
  Edition& edition = *shipment.edition;
  std::vector<Twin> twins = twins_of(shipment, work);
  std::erase_if(twins, [&](const Twin& twin) {
    return old_digests != nullptr && (*old_digests)[twin.tensor] != (*old_digests)[twin.original];
  });
  Encoded encoded = encode(edition.weights(),
                           {.expected = {&edition.schema()},
                            .old = old,
                            .old_digests = old_digests,
                            .twins = std::move(twins),
                            .profile = options_.profile,
                            .bucket_bytes = options_.bucket_bytes},
                           upload.sink(work.deadline), work);
  require_digests(edition.schema(), edition.digests(), encoded.table.digests);
  return encoded;
}

std::optional<MetaRef> Sender::upload_owed_files(bool starts_afresh, const Deadline& deadline) {
  const ManifestPtr& tip = writer_.tip();
  if (owed_side_files_.empty()) return tip ? tip->side_files : std::nullopt;
  StreamReader& reader = courier_.reader();
  FileList list;
  if (tip && !starts_afresh) {
    list = with_retries(deadline, [&](bool) { return reader.file_list(*tip, deadline); });
  }
  return upload_side_files(reader.store(), owed_side_files_, std::move(list), deadline);
}

void Sender::look_after_stream(const Shipment& shipment, Report& report, Work& work) {
  StreamReader& reader = courier_.reader();
  const Manifest& tip = *writer_.tip();
  const Deadline& deadline = work.deadline;
  const auto update_index = [&] { return write_index(reader.store(), tip.version, deadline); };
  wants_anchor_ = work.team.any(
      work.team.leads() && is_anchor_due(reader, tip, update_index(), deadline), deadline);
  if (wants_anchor_ && shipment.edition) {
    const AnchorOptions options{.bucket_bytes = options_.bucket_bytes,
                                .twins = twins_of(shipment, work)};
    report.anchor_bytes = work.team.leaders(
        write_anchor(reader, tip, shipment.edition->weights(), options, work), deadline);
    wants_anchor_ = false;
    if (work.team.leads()) update_index();
  }
  if (!options_.keep || !work.team.leads()) return;
  if (tip.kind == VersionKind::kAnchor || report.anchor_bytes != 0)
    known_anchors_[tip.version] = true;
  collect(courier_, tip, *options_.keep, known_anchors_, work.deadline);
}

}  // namespace sparsesync
