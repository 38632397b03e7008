#include "sync/sender.h"

#include "base/fail.h"
#include "delta/encoder.h"
#include "delta/twins.h"
#include "stream/anchors.h"
#include "stream/planner.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

// Each is lost to a commit that was already on its way, so few can follow one another.
constexpr int kCommitTries = 4;

Encoded without_buckets(const Snapshot& snapshot, std::optional<Hash128> from) {
  return {{.from = from, .to = snapshot.digest(), .digests = snapshot.digests()}};
}

}  // namespace

Sender::Sender(std::shared_ptr<Store> store, const PublisherOptions& options,
               const Deadline& deadline)
    : options_(options),
      courier_(std::move(store), options.base, options.snapshot_dir),
      writer_(courier_.reader(), options.resume, deadline) {}

ManifestPtr Sender::tip(const Deadline& deadline) {
  writer_.settle(deadline);
  return writer_.tip();
}

std::shared_ptr<const Schema> Sender::schema(const Manifest& manifest, const Deadline& deadline) {
  return with_retries(deadline, [&](bool) { return courier_.reader().schema(manifest, deadline); });
}

std::unique_ptr<Upload> Sender::start_upload(bool is_delta, const Deadline& deadline) {
  return std::make_unique<Upload>(courier_.reader().store(),
                                  writer_.start_attempt(is_delta, deadline.runtime()), deadline);
}

Report Sender::send(Shipment& shipment, Work& work) {
  if (shipment.kind != VersionKind::kDelta && !shipment.side_files.empty())
    owed_side_files_.clear();
  for (const auto& [name, content] : shipment.side_files) owed_side_files_[name] = content;
  for (int tries = 0; tries < kCommitTries; ++tries) {
    std::optional<Report> report = try_to_commit(shipment, work);
    if (!report) continue;
    owed_side_files_.clear();
    try {
      look_after_stream(shipment.snapshot.get(), *report, work);
    } catch (const Error& error) {
      report->warning = error.what();
    }
    courier_.finish(report->version);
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
  writer_.require_in_charge(deadline);
  const ManifestPtr tip = writer_.tip();
  Manifest manifest{.metadata = shipment.metadata, .kind = shipment.kind};
  std::optional<Encoded> encoded;
  const bool is_under_way = upload && upload->version() == writer_.next_version();
  if (!is_under_way) upload = start_upload(shipment.delta.has_value(), deadline);
  if (shipment.delta && tip && to_hex(shipment.delta->encoded.table.from.value()) == tip->digest) {
    for (const SharedBytes& bucket : shipment.delta->buckets) {
      if (!is_under_way) upload->add_bucket(bucket);
    }
    encoded = shipment.delta->encoded;
  } else if (!shipment.snapshot) {
    fail<StoreError>("this version was encoded against one that failed. Publish again.");
  } else if (shipment.kind == VersionKind::kBase) {
    encoded = without_buckets(*shipment.snapshot, std::nullopt);
  } else if (shipment.kind == VersionKind::kDelta && tip) {
    encoded = upload_difference(*shipment.snapshot, *upload, work);
  }
  if (!encoded) {
    manifest.kind = VersionKind::kAnchor;
    upload = start_upload(false, deadline);
    encoded = upload_encoded(*shipment.snapshot, nullptr, nullptr, *upload, work);
  }

  const bool is_delta = manifest.kind == VersionKind::kDelta;
  const std::shared_ptr<const Schema> old_schema = is_delta ? schema(*tip, deadline) : nullptr;
  const Schema& tensors = is_delta ? *old_schema : shipment.snapshot->schema();
  manifest.digest = to_hex(encoded->table.to);
  manifest.changed = encoded->changed;
  manifest.schema = is_delta ? tip->schema : upload_schema(store, tensors, deadline);
  manifest.side_files = upload_owed_files(shipment.kind != VersionKind::kDelta, deadline);
  manifest.payload = upload->finish(encoded->table, deadline);
  if (!writer_.commit(manifest, replay_cost(manifest.payload.bytes, tensors), *upload, deadline)) {
    return std::nullopt;
  }
  return Report{
      .version = writer_.tip()->version,
      .digest = manifest.digest,
      .full = !is_delta,
      .changed = manifest.changed,
      .elements = tensors.total_cells(),
      .bytes = manifest.payload.bytes + writer_.tip()->frame_bytes,
      .dense_bytes = tensors.dense_bytes(),
      .encode_seconds = shipment.encode_time.count(),
      .upload_seconds = (deadline.runtime().now() - start).count(),
  };
}

// Without the old weights at hand, it rebuilds them from the new ones, the base and the stream.
// Returns nothing if that cannot be done.
std::optional<Encoded> Sender::upload_difference(Snapshot& snapshot, Upload& upload, Work& work) {
  const ManifestPtr tip = writer_.tip();
  if (to_hex(snapshot.digest()) == tip->digest) return without_buckets(snapshot, snapshot.digest());
  try {
    if (*schema(*tip, work.deadline) != snapshot.schema()) return std::nullopt;
    Chain chain = with_retries(work.deadline, [&](bool) {
      return courier_.fetch({tip, snapshot.schema().all(), &snapshot.digests()}, work).chain;
    });
    const TensorDigests old_digests = chain.digests;
    const ChainSource old_weights(std::move(chain), &snapshot.layout());
    const Layout old(old_weights, snapshot.schema());
    Encoded encoded = upload_encoded(snapshot, &old, &old_digests, upload, work);
    if (to_hex(encoded.table.from.value()) == tip->digest) return encoded;
  } catch (const NotFoundError&) {
    return std::nullopt;
  } catch (const CorruptError&) {
    return std::nullopt;
  } catch (const MismatchError&) {
    return std::nullopt;
  }
  return std::nullopt;
}

Encoded Sender::upload_encoded(Snapshot& snapshot, const Layout* old,
                               const TensorDigests* old_digests, Upload& upload, Work& work) const {
  std::vector<Twin> twins = find_equal_twins(snapshot.layout(), snapshot.digests(), work);
  std::erase_if(twins, [&](const Twin& twin) {
    return old_digests != nullptr && (*old_digests)[twin.tensor] != (*old_digests)[twin.original];
  });
  Encoded encoded = encode(snapshot.weights(),
                           {.expected = {&snapshot.schema()},
                            .old = old,
                            .old_digests = old_digests,
                            .twins = std::move(twins),
                            .profile = options_.profile,
                            .bucket_bytes = options_.bucket_bytes},
                           upload.sink(work.deadline), work);
  require_digests(snapshot.schema(), snapshot.digests(), encoded.table.digests);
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

void Sender::look_after_stream(Snapshot* snapshot, Report& report, Work& work) {
  StreamReader& reader = courier_.reader();
  const Manifest& tip = *writer_.tip();
  const Index index = write_index(reader.store(), tip.version, work.deadline);
  wants_anchor_ = is_anchor_due(reader, tip, index, work.deadline);
  if (wants_anchor_ && snapshot != nullptr) {
    report.anchor_bytes =
        write_anchor(reader, tip, snapshot->weights(), {options_.bucket_bytes}, work);
    wants_anchor_ = false;
    write_index(reader.store(), tip.version, work.deadline);
  }
  if (!options_.keep) return;
  if (tip.kind == VersionKind::kAnchor || report.anchor_bytes != 0)
    known_anchors_[tip.version] = true;
  collect(courier_, tip, *options_.keep, known_anchors_, work.deadline);
}

}  // namespace sparsesync
