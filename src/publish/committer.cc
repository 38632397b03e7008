#include "publish/committer.h"

#include "base/fail.h"
#include "base/scope_exit.h"
#include "stream/objects.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

// Each is lost to a commit that was already on its way, so few can follow one another.
constexpr int kCommitTries = 4;

PublishFacts facts_of(const PendingVersion& version, const ManifestPtr& tip) {
  PublishFacts facts{version.kind};
  if (tip) facts.tip = tip->digest;
  if (version.delta) facts.delta_from = to_hex(version.delta->table.from.value());
  if (version.weights) facts.weights = to_hex(version.weights->digest());
  return facts;
}

EncodeResult without_buckets(const PendingVersion& version, std::optional<Hash128> from,
                             Profile profile, GroupCall& call) {
  const DigestedWeights& weights = *version.weights;
  EncodeResult result{{profile, from, weights.digest(), weights.digests()}};
  if (version.cuts) result.cut_sums = sum_blocks_together(weights.map(), version.cuts, call);
  return result;
}

UploadOptions upload_options(const PendingVersion& version, const PublisherOptions& options) {
  return {options.profile, options.bucket_bytes, version.assignment.get(), version.cuts};
}

}  // namespace

Committer::Committer(std::shared_ptr<Store> store, std::shared_ptr<const Source> base,
                     const PublisherOptions& options, GroupCall& call)
    : options_(options),
      client_(std::move(store), std::move(base), options.snapshot_dir),
      maintenance_(client_, options.keep, options.resume) {
  if (call.ranks.leads()) writer_.emplace(reader_, options.resume, call.deadline);
  share_tip(call);
  const std::uint64_t epoch = call.ranks.broadcast(writer_ ? writer_->epoch() : 0);
  if (writer_) return;
  with_retries(call.deadline, [&](bool) {
    if (reader_.get_record(keys::numbered(keys::kEpochs, epoch), call.deadline)) return;
    fail<StoreError>("{} is not the store that rank 0 writes to. Choose one that all ranks share.",
                     quote(reader_.store().name()));
  });
}

void Committer::share_tip(GroupCall& call) {
  if (writer_) tip_ = writer_->tip();
  Buffer message;
  if (writer_ && tip_ && !call.ranks.is_alone()) {
    put_varint(message, tip_->version);
    put_varint(message, tip_->checksum);
    put_bytes(message, make_record(*tip_));
  }
  message = call.ranks.broadcast(std::move(message));
  if (writer_ || message.empty()) return;
  WireReader reader(message, kRankMessage);
  const std::uint64_t version = reader.varint();
  const std::uint64_t checksum = reader.varint();
  Manifest tip = parse_manifest(reader.rest(), version, kRankMessage);
  tip.checksum = checksum;  // Another release may have spelt the stored record differently.
  tip_ = std::make_shared<const Manifest>(std::move(tip));
  reader_.set_head(tip_);
}

ManifestPtr Committer::settled_tip(GroupCall& call) {
  if (writer_) writer_->settle(call.deadline);
  share_tip(call);
  return tip_;
}

std::shared_ptr<const Schema> Committer::schema(const Manifest& manifest,
                                                const Deadline& deadline) {
  return with_retries(deadline, [&](bool) { return reader_.schema(manifest, deadline); });
}

TensorDigests Committer::tip_digests(const Deadline& deadline) {
  return with_retries(deadline,
                      [&](bool) { return reader_.table(*tip_, tip_->data, deadline)->digests; });
}

SideFiles Committer::side_files(const Deadline& deadline) {
  SideFiles files;
  if (!tip_) return files;
  catch_damage([&] {
    files =
        with_retries(deadline, [&](bool) { return reader_.side_files(*tip_, nullptr, deadline); });
  });
  return files;
}

void Committer::start_upload(bool is_delta, const Deadline& deadline, GroupCall& call) {
  const std::uint64_t id =
      call.ranks.broadcast(writer_ ? writer_->start_attempt(is_delta, deadline.runtime()).id : 0);
  if (std::exchange(has_uncommitted_upload_, true)) maintenance_.note_failed_upload();
  upload_.emplace(reader_.store(), Attempt{next_version(), false, id}, deadline, call.ranks.rank());
}

KeptBucketSink Committer::start_early_upload(const Deadline& deadline, GroupCall& call) {
  start_upload(true, deadline, call);
  return std::bind_front(&Upload::add_bucket, &*upload_);
}

Report Committer::commit(const PendingVersion& version, GroupCall& call) {
  const BusMeter meter;
  if (!version.delta || !version.delta->is_uploading) drop_upload();
  if (version.kind != VersionKind::kDelta && !version.side_files.empty()) owed_side_files_.clear();
  for (const auto& [name, content] : version.side_files) owed_side_files_[name] = content;
  for (int tries = 0; tries < kCommitTries; ++tries) {
    std::optional<Report> report = try_to_commit(version, call);
    if (!report) continue;
    owed_side_files_.clear();
    owes_full_version_ = false;
    maintain(version, *report, call);
    const DeviceUse use = meter.use() += version.device_use;
    report->backend = use.backend();
    report->bus_bytes = use.bus_bytes;
    return *report;
  }
  fail<StoreError>("late commits keep taking the next version in {}. Publish again.",
                   quote(reader_.store().name()));
}

// Nothing if a late commit took the version's number.
std::optional<Report> Committer::try_to_commit(const PendingVersion& version, GroupCall& call) {
  const ScopeExit ends_upload([&] { drop_upload(); });
  const Seconds start = call.deadline.runtime().now();
  if (writer_) writer_->require_in_charge(call.deadline);
  share_tip(call);
  const EncodeResult encoded = upload(plan_publish(facts_of(version, tip_)), version, call);
  const std::shared_ptr<const Schema> tips =
      encoded.table.from ? schema(*tip_, call.deadline) : nullptr;
  const Schema& tensors = tips ? *tips : version.weights->schema();

  await_every_rank(*upload_, call);
  bool has_won = false;
  if (writer_) {
    const Manifest manifest = finish_upload(version, encoded, tensors, call.deadline);
    has_won = writer_->append(manifest, replay_cost(manifest.data.bytes, tensors), *upload_,
                              call.deadline);
  }
  has_won = call.ranks.any(has_won);
  upload_->set_kept(has_won);
  share_tip(call);
  if (!has_won) return std::nullopt;
  has_uncommitted_upload_ = false;
  return Report{
      .version = tip_->version,
      .digest = tip_->digest,
      .full = tip_->kind != VersionKind::kDelta,
      .changed = tip_->changed,
      .elements = tensors.total_cells(),
      .bytes = tip_->data.bytes + tip_->frame_bytes,
      .dense_bytes = tensors.dense_bytes(),
      .encode_seconds = version.encode_time.count(),
      .upload_seconds = (call.deadline.runtime().now() - start).count(),
  };
}

// Leaves upload_ with all of this rank's buckets on their way.
EncodeResult Committer::upload(PublishPlan plan, const PendingVersion& version, GroupCall& call) {
  const bool is_delta = plan == PublishPlan::kDelta;
  if (is_delta && upload_ && upload_->version() == next_version()) return *version.delta;
  start_upload(is_delta, call.deadline, call);
  switch (plan) {
    case PublishPlan::kDelta:
      for (const SharedBytes& bucket : version.delta->buckets) upload_->add_bucket(bucket);
      return *version.delta;
    case PublishPlan::kUnchanged:
      return without_buckets(version, version.weights->digest(), options_.profile, call);
    case PublishPlan::kBase:
      return without_buckets(version, std::nullopt, options_.profile, call);
    case PublishPlan::kAbandon:
      fail<StoreError>("this version was encoded against one that failed. Publish again.");
    case PublishPlan::kRebase:
      if (std::optional<EncodeResult> encoded = upload_rebased(version, true, call))
        return *encoded;
      // A rebase that failed may have left buckets.
      start_upload(false, call.deadline, call);
      if (call.ranks.is_alone()) break;
      // A rank's own shards cannot start a replay of deltas that were split in another way.
      if (std::optional<EncodeResult> encoded = upload_rebased(version, false, call))
        return *encoded;
      start_upload(false, call.deadline, call);
      break;
    case PublishPlan::kAnchor:
      break;
  }
  return encode_into(*upload_, *version.weights, nullptr, upload_options(version, options_), call);
}

// It rebuilds the tip from the stream, the base and perhaps the new weights. Nothing if it cannot.
std::optional<EncodeResult> Committer::upload_rebased(const PendingVersion& version,
                                                      bool starts_from_weights, GroupCall& call) {
  const DigestedWeights& weights = *version.weights;
  const FetchRequest request{tip_, weights.map().held(),
                             starts_from_weights ? &weights.digests() : nullptr};
  EncodeResult encoded;
  const auto rebase = [&] {
    if (*schema(*tip_, call.deadline) != weights.schema())
      throw MismatchError("the shapes have changed");
    const DigestedWeights old = result_of(
        with_retries(call.deadline, [&](bool) { return client_.fetch(request, call).chain; }),
        &weights.map());
    encoded = encode_into(*upload_, weights, &old, upload_options(version, options_), call);
  };
  try {
    if (!catch_damage([&] { call.ranks.all_or_none(rebase); })) return encoded;
  } catch (const MismatchError&) {
    // An anchor needs no old weights.
  }
  return std::nullopt;
}

// Stores all else that the manifest names.
Manifest Committer::finish_upload(const PendingVersion& version, const EncodeResult& encoded,
                                  const Schema& tensors, const Deadline& deadline) {
  const bool is_delta = encoded.table.from.has_value();
  const bool is_base = version.kind == VersionKind::kBase;
  std::optional<MetaRef> cuts;
  if (encoded.cut_sums) cuts = upload_->add_cuts(*encoded.cut_sums);
  return {.digest = to_hex(encoded.table.to),
          .metadata = version.metadata,
          .schema = is_delta ? tip_->schema : upload_schema(reader_.store(), tensors, deadline),
          .side_files = upload_owed_files(version.kind != VersionKind::kDelta, deadline),
          .kind = is_delta  ? VersionKind::kDelta
                  : is_base ? VersionKind::kBase
                            : VersionKind::kAnchor,
          .data = upload_->finish(encoded.table, deadline),
          .changed = encoded.changed,
          .cuts = std::move(cuts)};
}

std::optional<MetaRef> Committer::upload_owed_files(bool starts_afresh, const Deadline& deadline) {
  if (owed_side_files_.empty()) return tip_ ? tip_->side_files : std::nullopt;
  FileList list;
  if (tip_ && !starts_afresh) {
    list = with_retries(deadline, [&](bool) { return reader_.file_list(*tip_, deadline); });
  }
  return upload_side_files(reader_.store(), owed_side_files_, std::move(list), deadline);
}

// The version is committed, so a failure here is only a warning.
void Committer::maintain(const PendingVersion& version, Report& report, GroupCall& call) {
  const UploadOptions options{.bucket_bytes = options_.bucket_bytes,
                              .assignment = version.assignment.get(),
                              .cuts = version.cuts};
  Maintenance::Outcome outcome{.warning = version.warning};
  try {
    call.ranks.all_or_none(
        [&] { maintenance_.follow_commit(*tip_, version.weights.get(), options, outcome, call); });
  } catch (const Error& error) {
    outcome.warning = error.what();
  }
  report.anchor_bytes = outcome.anchor_bytes;
  report.warning = std::move(outcome.warning);
  client_.forget_all_but(report.version);
}

}  // namespace sparsesync
