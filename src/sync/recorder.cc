#include "sync/recorder.h"

#include "base/fail.h"
#include "delta/part_sums.h"
#include "delta/survey.h"

namespace sparsesync {

Casting casting_for(const PublisherOptions& options) {
  if (options.dtype) return Casting::kFromAnyFloat;
  return options.base ? Casting::kFromF32 : Casting::kNone;
}

Recorder::Recorder(const PublisherOptions& options) : options_(options) {
  if (!options.tracker) return;
  ChangeLog& log = options.tracker->log();
  if (log.has_publisher.exchange(true)) {
    fail<std::invalid_argument>("the tracker serves another publisher. Close that one first");
  }
  log_ = &log;
}

std::unique_ptr<Turnstile::Turn> Recorder::take_turn(const Deadline& deadline) {
  return log_ != nullptr ? std::make_unique<Turnstile::Turn>(log_->turnstile, deadline) : nullptr;
}

void Recorder::release_tracker() {
  if (log_ != nullptr) std::exchange(log_, nullptr)->has_publisher = false;
}

void Recorder::learn_base(const Source& base) {
  base_schema_ = Schema::of(base.shards());
  if (!honours_dtype(*base_schema_)) {
    fail<MismatchError>(
        "dtype asks for {0}, but a base sets the dtypes, and this one has no {0} tensor. Leave out "
        "the "
        "base, or save it as {0}.",
        dtype_name(options_.dtype.value()));
  }
}

void Recorder::read_base(Source& base, Work& work) {
  share_out(base, work);
  if (!division_) {
    return take_snapshot(base, {}, work);
  }
  // The trainer's shards will not be these, and the first publish reads the base again.
  const Expectation expected{&base_schema_.value(),
                             Casting::kNone,
                             {"this rank's base", "the others'", "Give every rank the same base."},
                             division_.get()};
  require_expected(division_->tensors, expected);
  edition_ = std::make_shared<LiveEdition>(base, expected, TensorDigests(), share_of(work.team));
  edition_->set_digests(digest_together(edition_->layout(), base_schema_->all(), work));
}

void Recorder::take_snapshot(Source& weights, const SurveyOptions& how, Work& work) {
  edition_ = snapshot_ = std::make_shared<Snapshot>(weights, how, options_.snapshot_dir, work,
                                                    options_.snapshot == SnapshotPlace::kDevice);
}

DeviceUse Recorder::take_tracker_use() {
  return log_ != nullptr ? std::exchange(log_->device_use, {}) : DeviceUse();
}

std::string Recorder::take_warning() {
  if (!snapshot_ || !snapshot_->take_lack_of_room()) return {};
  return "a GPU has no room for all of the snapshot, so some of it is in host memory and crosses "
         "the bus at each publish.";
}

void Recorder::share_out(const Source& weights, Work& work) {
  if (work.team.is_alone() && log_ == nullptr) return;
  std::shared_ptr<const Division> division = divide(weights, division_, work);
  if (division != division_) clear();
  division_ = std::move(division);
}

Expectation Recorder::expect(const Schema* schema) const {
  const char* remedy =
      base_schema_
          ? "The base set the stream's tensors: if it was the wrong one, remove the stream and "
            "start again. To change them, publish a full version."
          : "To cast floats, give the publisher a dtype or a base. To change the stream, publish a "
            "full version.";
  return {schema, casting_for(options_), {"the stream", "the weights", remedy}, division_.get()};
}

bool Recorder::honours_dtype(const Schema& schema) const {
  if (!options_.dtype) return true;
  bool has_castable = false;
  for (const TensorSpec& tensor : schema.tensors()) {
    if (tensor.dtype == options_.dtype) return true;
    has_castable = has_castable || can_cast(tensor.dtype, *options_.dtype, Casting::kFromAnyFloat);
  }
  return !has_castable;
}

bool Recorder::fits(const Source& weights, const Schema& schema) const {
  if (weights.is_one_pass() || !honours_dtype(schema)) return false;
  try {
    require_expected(division_ ? division_->tensors : weights.shards(), expect(&schema));
    return true;
  } catch (const MismatchError&) {
    return false;
  }
}

void Recorder::start_from(Source& weights, const Schema* stream, bool full, Work& work) {
  if (stream != nullptr && !full && !honours_dtype(*stream)) {
    fail<MismatchError>("dtype is {}, but the stream has no such tensor. Publish a full version.",
                        dtype_name(options_.dtype.value()));
  }
  const bool keeps_schema = stream != nullptr && (!full || fits(weights, *stream));
  SurveyOptions how{.expected = expect(keeps_schema ? stream : nullptr),
                    .preferred = base_schema_ ? &*base_schema_ : nullptr,
                    .dtype = options_.dtype};
  Schema own;
  if (division_ && !keeps_schema) {
    own = cast_schema(division_->tensors, how);
    how.expected.schema = &own;
  }
  if (division_) require_expected(division_->tensors, how.expected);
  // One copy of the weights at a time.
  clear();
  if (log_ == nullptr) return take_snapshot(weights, how, work);
  edition_ = std::make_shared<LiveEdition>(weights, how.expected,
                                           survey(weights, work, how).digests, share_of(work.team));
  log_->follow(&edition_->layout(), how.expected.casting);
  log_->missed.clear();
}

std::optional<EncodedDelta> Recorder::record_change(Source& weights, std::unique_ptr<Upload> upload,
                                                    Work& work) {
  if (division_) require_expected(division_->tensors, expect(&edition_->schema()));
  Step& step = steps_.emplace_back(edition_->digests());
  if (snapshot_) step.of_snapshot.emplace(*snapshot_);
  EncodedDelta delta;
  try {
    delta = log_ != nullptr
                ? encode_tracked(weights, std::move(upload), work)
                : encode_step(weights, {.old = &snapshot_->layout(), .step = &*step.of_snapshot},
                              std::move(upload), work);
  } catch (...) {
    take_back_last_step();
    throw;
  }
  // The digest of the old values is computed, not assumed. A bit that flipped in the snapshot, or
  // weights that moved while they were read, show here.
  const bool was_sound = delta.encoded.table.from == edition_->digest();
  edition_->set_digests(delta.encoded.table.digests);
  if (was_sound) return delta;
  steps_.clear();
  edition_->set_digests(digest_together(edition_->layout(), edition_->schema().all(), work));
  return std::nullopt;
}

EncodedDelta Recorder::encode_step(Source& weights, EncodeOptions how,
                                   std::unique_ptr<Upload> upload, Work& work) {
  how.expected = expect(&edition_->schema());
  how.old_digests = &edition_->digests();
  how.profile = options_.profile;
  how.bucket_bytes = options_.bucket_bytes;
  if (division_) how.twins = division_->twins(edition_->schema(), how.old_digests);
  EncodedDelta delta{.upload = std::move(upload)};
  Spool spool(options_.snapshot_dir);
  const auto sink = [&](Buffer bucket) {
    delta.buckets.push_back(spool.keep(std::move(bucket)));
    if (delta.upload) delta.upload->add_bucket(delta.buckets.back());
  };
  delta.encoded = encode(weights, how, sink, work);
  return delta;
}

// Encoding digests the old values anyway, so a write that the tracker missed is looked for in
// advance only where there was one last time. Finding another means encoding again.
EncodedDelta Recorder::encode_tracked(Source& weights, std::unique_ptr<Upload> upload, Work& work) {
  edition_ = std::make_shared<LiveEdition>(weights, expect(&edition_->schema()),
                                           edition_->digests(), share_of(work.team));
  const Schema& schema = edition_->schema();
  const Undone undone(*edition_, *log_);
  const Layout old(undone, schema, nullptr, share_of(work.team));
  EncodeOptions how{.old = &old, .is_lost = std::vector<bool>(schema.size())};
  std::vector<std::size_t> lost;
  const auto find_lost = [&](const TensorDigests& found, const std::vector<std::size_t>& tensors) {
    const std::size_t known = lost.size();
    for (const std::size_t tensor : tensors) {
      if (how.is_lost[tensor] || found[tensor] == edition_->digests()[tensor]) continue;
      how.is_lost[tensor] = true;
      lost.insert(std::upper_bound(lost.begin(), lost.end(), tensor), tensor);
    }
    return lost.size() > known;
  };
  Buffer listed;
  for (const std::size_t tensor : suspects_) put_varint(listed, tensor);
  // A rank that timed out in the last call has an older list.
  if (work.team.agrees(std::move(listed), work.deadline) && !suspects_.empty()) {
    find_lost(digest_together(old, suspects_, work), suspects_);
  }
  EncodedDelta delta = encode_step(weights, how, std::move(upload), work);
  if (find_lost(delta.encoded.old_digests, schema.all())) {
    delta = {};
    delta = encode_step(weights, how, nullptr, work);
    if (find_lost(delta.encoded.old_digests, schema.all())) {
      fail<MismatchError>("the weights changed while they were being read. Hold them still.");
    }
  }
  delta.encoded.table.from = edition_->digest();
  log_->missed = schema.names(lost);
  suspects_ = std::move(lost);
  steps_.back().tracked = log_->take();
  return delta;
}

void Recorder::take_back_last_step() {
  if (steps_.back().of_snapshot) steps_.back().of_snapshot->undo();
  if (log_ != nullptr) log_->give_back(std::move(steps_.back().tracked));
  edition_->set_digests(std::move(steps_.back().digests_before));
  steps_.pop_back();
}

bool Recorder::return_to(const std::string& digest) {
  if (!edition_) return false;
  while (to_hex(edition_->digest()) != digest) {
    if (steps_.empty()) return false;
    take_back_last_step();
  }
  steps_.clear();
  return true;
}

void Recorder::forget_all_but(std::size_t steps) {
  while (steps_.size() > steps) steps_.pop_front();
}

void Recorder::clear() {
  steps_.clear();
  suspects_.clear();
  snapshot_.reset();
  edition_.reset();
  if (log_ != nullptr) log_->follow(nullptr, Casting::kNone);
}

}  // namespace sparsesync
