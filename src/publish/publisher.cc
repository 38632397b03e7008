#include "sparsesync/publisher.h"

#include <unistd.h>

#include "base/fail.h"

#include "base/waiting.h"
#include "checkpoint/checkpoint.h"

#include "delta/split.h"
#include "publish/committer.h"
#include "publish/delta_maker.h"
#include "publish/fitter.h"
#include "publish/upload_queue.h"
#include "publish/version_files.h"
#include "stream/objects.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

PublisherOptions checked(PublisherOptions options) {
  require_thread_count(options.threads);
  if (options.keep) require_valid_keep(*options.keep);
  require_cast_dtype(options.dtype);
  require_valid_split(options.split);
  if (options.bucket_bytes != kGrowingBuckets &&
      (options.bucket_bytes < limits::kSmallestBucketBytes ||
       options.bucket_bytes > limits::kBucketBytes)) {
    fail<std::invalid_argument>("bucket_bytes must be from {} to {}, not {}",
                                limits::kSmallestBucketBytes, limits::kBucketBytes,
                                options.bucket_bytes);
  }
  if (options.snapshot == SnapshotPlace::kDevice && options.tracker) {
    fail<std::invalid_argument>(
        "a tracker takes the place of the snapshot, so there is none to keep on a device");
  }
  if (options.quantize) quantization_name(*options.quantize);
  if (!options.quantize && !options.quantize_skip.empty()) {
    fail<std::invalid_argument>("without quantize there is nothing for its patterns to skip");
  }
  if (!options.base && !options.upload_base) {
    fail<std::invalid_argument>("without a base there is no upload of it to leave out");
  }
  return options;
}

// What the ranks must have in common.
std::string describe_opening(const PublisherOptions& options) {
  return fmt::format(
      "open a publisher (base: {}, upload_base: {}, dtype: {}, profile: {}, tracker: {}, split: "
      "{}, "
      "quantize: {} but for [{}])",
      options.base.has_value(), options.upload_base,
      options.dtype ? dtype_name(*options.dtype) : "none",
      options.profile == Profile::kSmallest ? "smallest" : "sliceable", options.tracker != nullptr,
      describe(options.split), options.quantize ? quantization_name(*options.quantize) : "none",
      quote_some(options.quantize_skip));
}

void suggest_cast(const Schema& schema, std::uint64_t changed, Advice& advice) {
  if (2 * changed < schema.total_cells()) return;
  std::uint64_t f32_cells = 0;
  for (const TensorSpec& tensor : schema.tensors()) {
    if (tensor.dtype == DType::kF32) f32_cells += volume(tensor.shape);
  }
  if (2 * f32_cells <= schema.total_cells()) return;
  advice.add(
      "nearly every FP32 weight changes in a step. If the workers run BF16, start a stream with "
      "the dtype BF16 (--dtype BF16), whose deltas are far smaller.");
}

// Those of a stream's newest version, and a way to those of its first.
class StoredSchemas {
 public:
  StoredSchemas(std::shared_ptr<Store> store, const Deadline& deadline)
      : reader_(std::move(store)), deadline_(deadline) {
    with_retries(deadline, [&](bool) {
      if (const ManifestPtr head = reader_.head(deadline))
        newest_ = reader_.schema(*head, deadline);
    });
  }

  [[nodiscard]] const Schema* newest() const { return newest_.get(); }

  // It may be the first version's model or the newest's, since a full version can change the
  // shapes.
  void require_base(const Schema& base) {
    if (!newest_ || base == *newest_) return;
    const auto first = with_retries(deadline_, [&](bool) {
      return reader_.schema(*reader_.manifest(0, deadline_), deadline_);
    });
    if (base == *first) return;
    match_shards(base.whole_shards(), {newest_.get()})
        .differences.require_none(
            {"the stream", "the base",
             "Resume with the stream's own base, or start a new stream in another place.",
             "Give the dtype and quantize that the stream was started with."});
  }

 private:
  StreamReader reader_;
  const Deadline& deadline_;
  std::shared_ptr<const Schema> newest_;
};

}  // namespace

class Publisher::Impl {
 public:
  Impl(std::shared_ptr<Store> store, PublisherOptions options, const CallOptions& call_options)
      : options_(checked(std::move(options))), maker_(options_), uploads_(options_.runtime) {
    GroupCall call = start_call(call_options);
    const auto tracker_lock = maker_.lock_tracker(call.deadline);
    maker_.clear();
    call.run(describe_opening(options_), [&] { open(std::move(store), call); });
  }

  Report publish(Source& weights, const PublishOptions& options) {
    GroupCall call = start_call(options.call);
    const CallLock lock(mutex_, call.deadline);
    const auto tracker_lock = begin_publish(options, false, call);
    Report report;
    FittedWeights fitted;
    run_publish(call, [&] {
      report = commit_now(read_version(weights, fitted, options, false, call), call);
    });
    return report;
  }

  std::shared_ptr<PendingPublish> publish_async(Source& weights, const PublishOptions& options) {
    GroupCall call = start_call(options.call);
    const CallLock lock(mutex_, call.deadline);
    const auto tracker_lock = begin_publish(options, true, call);
    std::function<Report()> upload;
    FittedWeights fitted;
    run_publish(call, [&] {
      upload = commit_later(read_version(weights, fitted, options, true, call), call);
    });
    return uploads_.add(std::move(upload));
  }

  void close(const CallOptions& call) {
    if (is_forked_copy()) return;
    const Deadline deadline(call, options_.runtime);
    const CallLock lock(mutex_, deadline);
    uploads_.wait(0, deadline);
    const auto tracker_lock = maker_.lock_tracker(deadline);
    is_closed_ = true;
    maker_.clear();
    maker_.release_tracker();
    uploads_.report_failure();
  }

  std::vector<std::string> take_advice() { return advice_.take(); }

  [[nodiscard]] bool is_forked_copy() const { return ::getpid() != process_; }

 private:
  [[nodiscard]] GroupCall start_call(const CallOptions& call) const {
    return {options_.threads, Deadline(call, options_.runtime), options_.group};
  }

  void open(std::shared_ptr<Store> store, GroupCall& call) {
    // A base that cannot be used is refused before another publisher is fenced out.
    std::optional<StoredSchemas> stored;
    if (options_.base && options_.resume) stored.emplace(store, call.deadline);
    const std::shared_ptr<Checkpoint> base =
        fitter_.emplace(options_, stored ? stored->newest() : nullptr, advice_).base();
    if (base) maker_.learn_base(*fitter_->base_schema());
    if (stored) stored->require_base(*fitter_->base_schema());
    call.ranks.barrier();
    committer_.emplace(std::move(store), base, options_, call);
    if (!base || committer_->settled_tip(call)) return;
    PendingVersion version{.kind =
                               options_.upload_base ? VersionKind::kAnchor : VersionKind::kBase};
    if (!base->listing().is_single_file)
      version.side_files = read_folder_files(base->listing().folder, advice_);
    const FittedWeights fitted = fitter_->fit_base(call);
    maker_.read_base(*fitted.source, call);
    complete_files(version.side_files,
                   {.weights = *base, .schema = *fitter_->base_schema(), .plan = plan_of(fitted)},
                   nullptr, advice_);
    commit_now(std::move(version), call);
    if (!maker_.has_snapshot()) maker_.clear();
  }

  // Returns the tracker's lock.
  std::unique_ptr<CallLock> begin_publish(const PublishOptions& options, bool is_async,
                                          GroupCall& call) {
    if (is_closed_) fail<std::invalid_argument>("the publisher is closed");
    if (is_forked_copy()) fail<std::invalid_argument>("a publisher cannot be used after a fork");
    // Counted, or a late rank's weights could go into a version with the others' of the next step.
    const std::uint64_t number = ++publishes_;
    // An upload uses the group, whose exchanges must come in the same order on every rank.
    if (!call.ranks.is_alone()) uploads_.wait(0, call.deadline);
    std::unique_ptr<CallLock> tracker_lock = maker_.lock_tracker(call.deadline);
    call.ranks.begin_call(fmt::format("publish{}{}", options.full ? " a full version" : "",
                                      is_async ? " in the background" : ""),
                          number);
    return tracker_lock;
  }

  void run_publish(GroupCall& call, const std::function<void()>& act) {
    try {
      call.ranks.all_or_none(act);
    } catch (...) {
      if (uploads_.is_empty()) committer_->drop_upload();
      throw;
    }
  }

  // All that needs the trainer's weights to stay still. `fitted` must last for as long as they do.
  PendingVersion read_version(Source& weights, FittedWeights& fitted, const PublishOptions& options,
                              bool is_async, GroupCall& call) {
    const BusMeter meter;
    require_valid_metadata(options.metadata);
    PendingVersion version{.metadata = options.metadata};
    if (options.side_files) version.side_files = read_folder_files(*options.side_files, advice_);
    // The committer is the upload thread's while it has work.
    const bool is_idle =
        await_uploads(is_async && !options.full ? UploadQueue::kDepth - 1 : 0, call.deadline);
    const ManifestPtr tip = is_idle ? committer_->settled_tip(call) : nullptr;
    bool is_full = call.ranks.any(options.full || (is_idle && committer_->owes_full_version()));

    const Seconds start = options_.runtime->now();
    // An upload that is under way will make the baseline the tip.
    const bool is_baseline_tip =
        !is_full && maker_.baseline() && (!is_idle || (tip && maker_.return_to(tip->digest)));
    const std::shared_ptr<const Schema> schema =
        is_baseline_tip ? maker_.schema() : schema_of(tip, is_full, call.deadline);
    if (schema) choose_names(weights, *schema);
    const Occasion occasion = is_full                    ? Occasion::kFull
                              : tip && tip->version == 0 ? Occasion::kAfterBase
                                                         : Occasion::kDelta;
    fitted = fitter_->fit(weights, schema, occasion, call);
    is_full = is_full || fitted.needs_full_version;
    maker_.assign(*fitted.source, call);
    if (call.ranks.any(is_full || !is_baseline_tip || !maker_.baseline())) {
      start_afresh(*fitted.source, {is_full, fitted.keeps_dtypes, facts_of(weights)}, call);
      if (is_full) version.kind = VersionKind::kAnchor;
    } else if (is_idle) {
      const Deadline of_upload = is_async ? Deadline({}, options_.runtime) : call.deadline;
      version.delta =
          maker_.make_delta(*fitted.source, committer_->start_early_upload(of_upload, call), call);
    } else {
      // The link is busy, and this version's number is unsure.
      version.delta = maker_.make_delta(*fitted.source, nullptr, call);
    }
    version.encode_time = options_.runtime->now() - start;
    version.device_use = meter.use() += maker_.take_tracker_use();
    version.warning = maker_.take_warning();

    try {
      finish_reading(version, fitted,
                     {weights, maker_.baseline()->schema(), schema.get(), is_full, plan_of(fitted),
                      !has_read_},
                     call);
    } catch (...) {
      // The next delta must lead from the version that may be on its way.
      if (version.delta) maker_.undo_last();
      throw;
    }
    return version;
  }

  // What can be checked and decided only once the weights have been read.
  void finish_reading(PendingVersion& version, const FittedWeights& fitted,
                      const VersionFacts& facts, GroupCall& call) {
    fitter_.value().confirm(
        fitted, *maker_.baseline(), [&] { return committer_->tip_digests(call.deadline); }, call);
    if (version.delta) suggest_cast(facts.schema, version.delta->changed, advice_);
    if (call.ranks.leads()) {
      complete_files(
          version.side_files, facts, [&] { return committer_->side_files(call.deadline); },
          advice_);
    }
    has_read_ = true;
  }

  [[nodiscard]] const QuantizationPlan* plan_of(const FittedWeights& weights) const {
    return weights.is_quantized() ? &fitter_.value().plan().value() : nullptr;
  }

  void start_afresh(Source& weights, const FreshStart& start, GroupCall& call) {
    await_uploads(0, call.deadline);
    const auto schema = schema_of(committer_->settled_tip(call), start.is_full, call.deadline);
    maker_.start_from(weights, schema.get(), start, call);
    if (start.is_full) committer_->owe_full_version();
  }

  // Null without a tip. A full version writes the schema again, so it mends a damaged one.
  std::shared_ptr<const Schema> schema_of(const ManifestPtr& tip, bool is_full,
                                          const Deadline& deadline) {
    std::shared_ptr<const Schema> schema;
    if (!tip) return schema;
    const std::exception_ptr fault =
        catch_damage([&] { schema = committer_->schema(*tip, deadline); });
    if (fault && !is_full) std::rethrow_exception(fault);
    return schema;
  }

  // Waits until at most `most` go on, and returns whether none does.
  bool await_uploads(std::size_t most, const Deadline& deadline) {
    const std::size_t unfinished = uploads_.wait(does_upload_read_snapshot_ ? 0 : most, deadline);
    does_upload_read_snapshot_ = false;
    if (unfinished > 0) maker_.forget_all_but(unfinished);
    uploads_.report_failure();
    return unfinished == 0;
  }

  Report commit(const PendingVersion& version, GroupCall& call) {
    Report report = committer_->commit(version, call);
    if (options_.on_commit) options_.on_commit(report);
    return report;
  }

  Report commit_now(PendingVersion version, GroupCall& call) {
    version.weights = maker_.baseline();
    version.assignment = maker_.assignment();
    version.cuts = maker_.cuts();
    Report report = commit(version, call);
    maker_.forget_all_but(0);
    return report;
  }

  // Returns the task for the upload thread.
  std::function<Report()> commit_later(PendingVersion version, GroupCall& call) {
    const bool needs_weights = call.ranks.any(!version.delta || committer_->wants_anchor());
    if (needs_weights && !maker_.has_snapshot()) {
      // The upload reads the trainer's own weights, so they are not done with until it ends.
      uploads_.wait(0, call.deadline);
      return [report = commit_now(std::move(version), call)] { return report; };
    }
    if (needs_weights) version.weights = maker_.baseline();
    version.assignment = maker_.assignment();
    version.cuts = maker_.cuts();
    does_upload_read_snapshot_ = needs_weights;
    return [this, pending = std::make_shared<PendingVersion>(std::move(version))] {
      GroupCall background = start_call({});
      Report report;
      background.run("upload a version", [&] { report = commit(*pending, background); });
      return report;
    };
  }

  const PublisherOptions options_;
  const pid_t process_ = ::getpid();
  CallMutex mutex_;
  Advice advice_;
  std::optional<Fitter> fitter_;
  DeltaMaker maker_;
  std::optional<Committer> committer_;
  bool does_upload_read_snapshot_ = false;
  std::uint64_t publishes_ = 0;
  bool has_read_ = false;  // Any weights but the base.
  bool is_closed_ = false;
  UploadQueue uploads_;  // Last, so that its thread ends before what it uses.
};

Publisher::Publisher(std::shared_ptr<Store> store, PublisherOptions options,
                     const CallOptions& call)
    : impl_(std::make_unique<Impl>(std::move(store), std::move(options), call)) {}

Publisher::~Publisher() {
  // The upload thread did not survive the fork, so waiting for it would never end.
  if (impl_->is_forked_copy()) std::ignore = impl_.release();
}

Report Publisher::publish(Source& weights, const PublishOptions& options) {
  return impl_->publish(weights, options);
}

std::shared_ptr<PendingPublish> Publisher::publish_async(Source& weights,
                                                         const PublishOptions& options) {
  return impl_->publish_async(weights, options);
}

std::vector<std::string> Publisher::take_advice() {
  return impl_->take_advice();
}

void Publisher::close(const CallOptions& call) {
  impl_->close(call);
}

}  // namespace sparsesync
