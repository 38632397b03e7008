#include "publish/delta_maker.h"

#include "backend/shard_views.h"
#include "base/fail.h"
#include "delta/split.h"
#include "model/casts.h"
#include "publish/fitter.h"
#include "publish/rewound_source.h"
#include "publish/tracker_access.h"
#include "ranks/totals.h"

namespace sparsesync {

DeltaMaker::DeltaMaker(const PublisherOptions& options)
    : options_(options),
      coverage_(options.group && options.group->size() > 1 ? Coverage::kPart : Coverage::kWhole) {
  if (!options.tracker) return;
  ChangeLog& log = TrackerAccess::log_of(*options.tracker);
  if (log.has_publisher.exchange(true)) {
    fail<std::invalid_argument>("the tracker serves another publisher. Close that one first");
  }
  log_ = &log;
}

std::unique_ptr<CallLock> DeltaMaker::lock_tracker(const Deadline& deadline) {
  return log_ != nullptr ? std::make_unique<CallLock>(log_->mutex, deadline) : nullptr;
}

void DeltaMaker::release_tracker() {
  if (log_ != nullptr) std::exchange(log_, nullptr)->has_publisher = false;
}

void DeltaMaker::learn_base(Schema schema) {
  cuts_ = choose_cuts(options_.split, schema);
  base_schema_ = std::move(schema);
}

void DeltaMaker::read_base(Source& base, GroupCall& call) {
  assign(base, call);
  ExpectedSchema expected = expect(&base_schema_.value());
  if (!assignment_) {
    snapshot_ = make_snapshot();
    baseline_ = std::make_shared<DigestedWeights>(
        snapshot_, digest_together(base, expected, snapshot_.get(), call));
    return;
  }
  // The trainer's shards will not be these, and the first publish reads the base again.
  expected.wording = {"this rank's base", "the others'", "Give every rank the same base."};
  require_whole_model(expected);
  view_in_place(base, expected, {*base_schema_});
  baseline_->set_digests(digest_together(baseline_->map(), base_schema_->all(), nullptr, call));
}

std::shared_ptr<Snapshot> DeltaMaker::make_snapshot() const {
  return std::make_shared<Snapshot>(SnapshotOptions{
      options_.snapshot_dir, options_.snapshot == SnapshotPlace::kDevice, coverage_});
}

void DeltaMaker::view_in_place(const Source& weights, const ExpectedSchema& expected,
                               ModelDigests model) {
  baseline_ = std::make_shared<DigestedWeights>(
      std::make_shared<CastSource>(weights, *expected.schema,
                                   require_match(weights.shards(), expected)),
      std::move(model), coverage_);
}

// A rank by itself cannot tell whether a tensor is missing.
void DeltaMaker::require_whole_model(const ExpectedSchema& expected) const {
  if (assignment_)
    require_match(assignment_->tensors, {expected.schema, expected.casting, expected.wording});
}

DeviceUse DeltaMaker::take_tracker_use() {
  return log_ != nullptr ? std::exchange(log_->device_use, {}) : DeviceUse();
}

std::string DeltaMaker::take_warning() {
  if (!snapshot_ || !snapshot_->take_lack_of_room()) return {};
  return "a GPU has no room for all of the snapshot, so some of it is in host memory and crosses "
         "the bus at each publish.";
}

void DeltaMaker::assign(const Source& weights, GroupCall& call) {
  if (call.ranks.is_alone() && log_ == nullptr) return;
  std::shared_ptr<const ShardAssignment> assignment = assign_shards(weights, assignment_, call);
  if (assignment != assignment_) clear();
  assignment_ = std::move(assignment);
}

ExpectedSchema DeltaMaker::expect(const Schema* schema) const {
  return {schema,
          casting_for(options_),
          {"the stream", "the weights",
           "If only the names differ, give the tensors those of the stream, as "
           "sparsesync.torch.renamed() "
           "does for a Hugging Face model. To change the stream's tensors, publish a full version.",
           "To cast floats, give the publisher a dtype. To quantize them as the stream has them, "
           "give it quantize."},
          coverage_,
          assignment_ ? &assignment_->is_replica : nullptr};
}

bool DeltaMaker::fits(const Source& weights, const Schema& schema) const {
  if (weights.is_one_pass() || !honours_dtype(schema, dtype_for(options_))) return false;
  const std::vector<ShardInfo>& shards = assignment_ ? assignment_->tensors : weights.shards();
  return !match_shards(shards, {&schema, casting_for(options_)}).differences.any();
}

void DeltaMaker::start_from(Source& weights, const Schema* stream, const FreshStart& start,
                            GroupCall& call) {
  if (start.keeps_dtypes) stream = nullptr;
  if (stream != nullptr && !start.is_full && !honours_dtype(*stream, dtype_for(options_))) {
    fail<MismatchError>("dtype is {}, but the stream has no such tensor. Publish a full version.",
                        dtype_name(dtype_for(options_).value()));
  }
  DTypeChoice choice = choose_dtypes(dtype_for(options_), start.facts);
  choice.preferred = base_schema_ && !start.keeps_dtypes ? &*base_schema_ : nullptr;
  choice.casting = casting_for(options_);
  const Schema* schema =
      stream != nullptr && (!start.is_full || fits(weights, *stream)) ? stream : nullptr;
  Schema own;
  if (schema == nullptr && assignment_) schema = &(own = cast_schema(assignment_->tensors, choice));
  const ExpectedSchema expected = expect(schema);
  require_whole_model(expected);
  // One copy of the weights at a time.
  clear();
  const std::shared_ptr<Snapshot> snapshot = log_ == nullptr ? make_snapshot() : nullptr;
  ModelDigests model = schema != nullptr ? digest_together(weights, expected, snapshot.get(), call)
                                         : digest_weights(weights, call, choice, snapshot.get());
  cuts_ = choose_cuts(options_.split, model.schema);
  if (snapshot) {
    baseline_ = std::make_shared<DigestedWeights>(snapshot, std::move(model), coverage_);
    snapshot_ = snapshot;
    return;
  }
  view_in_place(weights, expected, std::move(model));
  log_->follow(&baseline_->map(), expected.casting, cuts_);
  log_->missed.clear();
}

std::optional<EncodedDelta> DeltaMaker::make_delta(Source& weights, const KeptBucketSink& sink,
                                                   GroupCall& call) {
  require_whole_model(expect(&baseline_->schema()));
  Undo& undo = undos_.emplace_back(baseline_->digests());
  if (snapshot_) undo.of_snapshot.emplace(*snapshot_);
  EncodedDelta delta;
  try {
    delta = log_ != nullptr
                ? encode_tracked(weights, sink, call)
                : encode_change(weights, {.old = &baseline_->map(), .undo_log = &*undo.of_snapshot},
                                sink, call);
  } catch (...) {
    undo_last();
    throw;
  }
  // The digest of the old values is computed, not assumed. A bit that flipped in the snapshot, or
  // weights that moved while they were read, show here.
  const bool was_sound = delta.table.from == baseline_->digest();
  baseline_->set_digests(delta.table.digests);
  if (was_sound) return delta;
  undos_.clear();
  baseline_->set_digests(
      digest_together(baseline_->map(), baseline_->schema().all(), nullptr, call));
  return std::nullopt;
}

EncodedDelta DeltaMaker::encode_change(Source& weights, EncodeOptions how,
                                       const KeptBucketSink& sink, GroupCall& call) {
  how.expected = expect(&baseline_->schema());
  how.old_digests = &baseline_->digests();
  how.profile = options_.profile;
  how.cuts = cuts_;
  how.bucket_bytes = options_.bucket_bytes;
  if (assignment_) how.twins = assignment_->twins(baseline_->schema(), baseline_->digests());
  std::vector<SharedBytes> buckets;
  Spool spool(options_.snapshot_dir);
  const BucketSink keep = [&](Buffer bucket) {
    buckets.push_back(spool.keep(std::move(bucket)));
    if (sink) sink(buckets.back());
  };
  EncodeResult encoded = encode_together(weights, std::move(how), keep, call);
  return {std::move(encoded), std::move(buckets), sink != nullptr};
}

// Encoding digests the old values anyway, so a write that the tracker missed is looked for in
// advance only where there was one last time. Finding another means encoding again.
EncodedDelta DeltaMaker::encode_tracked(Source& weights, const KeptBucketSink& sink,
                                        GroupCall& call) {
  view_in_place(weights, expect(&baseline_->schema()), {baseline_->schema(), baseline_->digests()});
  const Schema& schema = baseline_->schema();
  const RewoundSource rewound(baseline_->map(), *log_);
  const TensorMap old(rewound, schema, coverage_);
  EncodeOptions how{.old = &old, .is_lost = std::vector<bool>(schema.size())};
  std::vector<std::size_t> lost;
  const auto find_lost = [&](const TensorDigests& found, const std::vector<std::size_t>& tensors) {
    const std::size_t known = lost.size();
    for (const std::size_t tensor : tensors) {
      if (how.is_lost[tensor] || found[tensor] == baseline_->digests()[tensor]) continue;
      how.is_lost[tensor] = true;
      lost.insert(std::upper_bound(lost.begin(), lost.end(), tensor), tensor);
    }
    return lost.size() > known;
  };
  Buffer listed;
  for (const std::size_t tensor : suspects_) put_varint(listed, tensor);
  // A rank that timed out in the last call has an older list.
  if (call.ranks.agrees(std::move(listed)) && !suspects_.empty()) {
    find_lost(digest_together(old, suspects_, cuts_.get(), call), suspects_);
  }
  EncodedDelta delta = encode_change(weights, how, sink, call);
  if (find_lost(delta.old_digests, schema.all())) {
    delta = {};
    delta = encode_change(weights, how, nullptr, call);
    if (find_lost(delta.old_digests, schema.all())) {
      fail<MismatchError>("the weights changed while they were being read. Hold them still.");
    }
  }
  delta.table.from = baseline_->digest();
  log_->missed = schema.names(lost);
  suspects_ = std::move(lost);
  undos_.back().of_tracker = log_->take();
  return delta;
}

void DeltaMaker::undo_last() {
  if (undos_.back().of_snapshot) undos_.back().of_snapshot->undo();
  if (log_ != nullptr) log_->give_back(std::move(undos_.back().of_tracker));
  baseline_->set_digests(std::move(undos_.back().digests_before));
  undos_.pop_back();
}

bool DeltaMaker::return_to(const std::string& digest) {
  if (!baseline_) return false;
  while (to_hex(baseline_->digest()) != digest) {
    if (undos_.empty()) return false;
    undo_last();
  }
  undos_.clear();
  return true;
}

void DeltaMaker::forget_all_but(std::size_t deltas) {
  while (undos_.size() > deltas) undos_.pop_front();
}

void DeltaMaker::clear() {
  undos_.clear();
  suspects_.clear();
  snapshot_.reset();
  baseline_.reset();
  if (log_ != nullptr) log_->follow(nullptr, Casting::kNone, nullptr);
}

}  // namespace sparsesync
