#include "sync/recorder.h"

#include "base/fail.h"
#include "delta/encoder.h"

namespace sparsesync {

Casting casting_for(const PublisherOptions& options) {
  if (options.dtype) return Casting::kFromAnyFloat;
  return options.base ? Casting::kFromF32 : Casting::kNone;
}

void Recorder::learn_base(const Source& base) {
  base_schema_ = Schema::of(base.shards());
  if (!honours_dtype(*base_schema_)) {
    fail<MismatchError>(
        "dtype is {}, but the base has no such tensor, and it sets the dtypes. Leave out one of "
        "the two, or save the base as {}.",
        dtype_name(options_.dtype.value()), dtype_name(options_.dtype.value()));
  }
}

void Recorder::copy_base(Source& base, Work& work) {
  snapshot_ = std::make_shared<Snapshot>(base, SurveyOptions{}, options_.snapshot_dir, work);
}

Expectation Recorder::expect(const Schema* schema) const {
  return {schema,
          casting_for(options_),
          {"the stream", "the weights",
           "To cast floats, give the publisher a dtype or a base. To change the stream, publish a "
           "full version."}};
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
    Intake(weights, expect(&schema)).take_batch();
    return true;
  } catch (const MismatchError&) {
    return false;
  }
}

void Recorder::copy(Source& weights, const Schema* stream, bool full, Work& work) {
  if (stream != nullptr && !full && !honours_dtype(*stream)) {
    fail<MismatchError>("dtype is {}, but the stream has no such tensor. Publish a full version.",
                        dtype_name(options_.dtype.value()));
  }
  const bool keeps_schema = stream != nullptr && (!full || fits(weights, *stream));
  // One copy of the weights at a time.
  clear();
  snapshot_ =
      std::make_shared<Snapshot>(weights,
                                 SurveyOptions{.expected = expect(keeps_schema ? stream : nullptr),
                                               .preferred = base_schema_ ? &*base_schema_ : nullptr,
                                               .dtype = options_.dtype},
                                 options_.snapshot_dir, work);
}

std::optional<EncodedDelta> Recorder::record_change(Source& weights, std::unique_ptr<Upload> upload,
                                                    Work& work) {
  Step& step = steps_.emplace_back(options_.snapshot_dir, snapshot_->digests());
  EncodedDelta delta{.upload = std::move(upload)};
  Spool spool(options_.snapshot_dir);
  try {
    delta.encoded = encode(
        weights,
        {.expected = expect(&snapshot_->schema()),
         .old = &snapshot_->layout(),
         .old_digests = &step.digests_before,
         .profile = options_.profile,
         .bucket_bytes = options_.bucket_bytes,
         .snapshot = snapshot_.get(),
         .undo = &step.undo},
        [&](Buffer bucket) {
          delta.buckets.push_back(spool.keep(std::move(bucket)));
          if (delta.upload) delta.upload->add_bucket(delta.buckets.back());
        },
        work);
  } catch (...) {
    take_back_last_step();
    throw;
  }
  // The digest of the old values is computed, not assumed. A bit that flipped in the snapshot, or
  // weights that moved while they were read, show here.
  const bool was_sound = delta.encoded.table.from == snapshot_->digest();
  snapshot_->set_digests(delta.encoded.table.digests);
  if (was_sound) return delta;
  steps_.clear();
  snapshot_->set_digests(digest_tensors(snapshot_->layout(), snapshot_->schema().all(), work));
  return std::nullopt;
}

void Recorder::take_back_last_step() {
  snapshot_->undo(steps_.back().undo);
  snapshot_->set_digests(std::move(steps_.back().digests_before));
  steps_.pop_back();
}

bool Recorder::return_to(const std::string& digest) {
  if (!snapshot_) return false;
  while (to_hex(snapshot_->digest()) != digest) {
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
  snapshot_.reset();
}

}  // namespace sparsesync
