#include "sparsesync/publisher.h"

#include <unistd.h>

#include "base/fail.h"
#include "base/folder.h"
#include "base/waiting.h"
#include "checkpoint/checkpoint.h"
#include "stream/retention.h"
#include "stream/retry.h"
#include "sync/outbox.h"
#include "sync/recorder.h"

namespace sparsesync {
namespace {

PublisherOptions checked(PublisherOptions options) {
  require_thread_count(options.threads);
  if (options.keep) require_valid_keep(*options.keep);
  require_cast_dtype(options.dtype);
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
  if (!options.base && !options.upload_base) {
    fail<std::invalid_argument>("without a base there is no upload of it to leave out");
  }
  return options;
}

// What the ranks must have in common.
std::string describe_opening(const PublisherOptions& options) {
  return fmt::format(
      "open a publisher (base: {}, upload_base: {}, dtype: {}, profile: {}, tracker: {})",
      options.base.has_value(), options.upload_base,
      options.dtype ? dtype_name(*options.dtype) : "none",
      options.profile == Profile::kSmallest ? "smallest" : "sliceable", options.tracker != nullptr);
}

// It may be the first version's model or the newest's, since a full version can change the shapes.
void require_base_of_stream(const Source& base, std::shared_ptr<Store> store,
                            const Deadline& deadline) {
  StreamReader reader(std::move(store));
  with_retries(deadline, [&](bool) {
    const ManifestPtr head = reader.head(deadline);
    if (!head) return;
    const Differences from_head = Layout(base, *reader.schema(*head, deadline)).differences();
    if (!from_head.any() ||
        Schema::of(base.shards()) == *reader.schema(*reader.manifest(0, deadline), deadline))
      return;
    from_head.require_none(
        {"the stream", "the base",
         "Resume with the stream's own base, or start a new stream in another place."});
  });
}

}  // namespace

class Publisher::Impl {
 public:
  Impl(std::shared_ptr<Store> store, PublisherOptions options, const CallOptions& call)
      : options_(checked(std::move(options))), recorder_(options_), outbox_(options_.runtime) {
    Work work = make_work(call);
    const auto tracking = recorder_.take_turn(work.deadline);
    recorder_.clear();
    work.as_team(describe_opening(options_), [&] { open(std::move(store), work); });
  }

  Report publish(Source& weights, const PublishOptions& options) {
    Work work = make_work(options.call);
    const Turnstile::Turn turn(turnstile_, work.deadline);
    Report report;
    ship(weights, options, false, work,
         [&](Shipment& shipment) { report = send_now(shipment, work); });
    return report;
  }

  std::shared_ptr<PendingPublish> publish_async(Source& weights, const PublishOptions& options) {
    Work work = make_work(options.call);
    const Turnstile::Turn turn(turnstile_, work.deadline);
    std::function<Report()> upload;
    ship(weights, options, true, work,
         [&](Shipment& shipment) { upload = plan_upload(shipment, work); });
    return outbox_.add(std::move(upload));
  }

  void close(const CallOptions& call) {
    if (is_forked_copy()) return;
    const Deadline deadline(call, options_.runtime);
    const Turnstile::Turn turn(turnstile_, deadline);
    outbox_.wait(0, deadline);
    const auto tracking = recorder_.take_turn(deadline);
    is_closed_ = true;
    recorder_.clear();
    recorder_.release_tracker();
    outbox_.report_failure();
  }

  [[nodiscard]] bool is_forked_copy() const { return ::getpid() != process_; }

 private:
  [[nodiscard]] Work make_work(const CallOptions& call) const {
    return {options_.threads, Deadline(call, options_.runtime), options_.group};
  }

  void open(std::shared_ptr<Store> store, Work& work) {
    // A base that cannot be used is refused before another publisher is fenced out.
    std::optional<Checkpoint> base;
    if (options_.base) recorder_.learn_base(base.emplace(*options_.base));
    if (base && options_.resume && work.team.leads())
      require_base_of_stream(*base, store, work.deadline);
    work.team.barrier(work.deadline);
    sender_.emplace(std::move(store), options_, work);
    if (!base || sender_->tip(work)) return;
    Shipment shipment{.kind = options_.upload_base ? VersionKind::kAnchor : VersionKind::kBase};
    if (!base->listing().is_single_file)
      shipment.side_files = read_side_files(base->listing().folder);
    recorder_.read_base(*base, work);
    send_now(shipment, work);
    if (!recorder_.has_snapshot()) recorder_.clear();
  }

  void ship(Source& weights, const PublishOptions& options, bool is_async, Work& work,
            const std::function<void(Shipment&)>& dispatch) {
    if (is_closed_) fail<std::invalid_argument>("the publisher is closed");
    if (is_forked_copy()) fail<std::invalid_argument>("a publisher cannot be used after a fork");
    // Counted, or a late rank's weights could go into a version with the others' of the next step.
    const std::uint64_t number = ++publishes_;
    // An upload uses the group, whose exchanges must come in the same order on every rank.
    if (!work.team.is_alone()) outbox_.wait(0, work.deadline);
    const auto tracking = recorder_.take_turn(work.deadline);
    const std::string call = fmt::format("publish{}{}", options.full ? " a full version" : "",
                                         is_async ? " in the background" : "");
    work.team.meet(call, work.deadline, number);
    work.team.together(work.deadline, [&] {
      Shipment shipment = read(weights, options, is_async, work);
      dispatch(shipment);
    });
  }

  Report send_now(Shipment& shipment, Work& work) {
    shipment.edition = recorder_.edition();
    shipment.division = recorder_.division();
    Report report = sender_->send(shipment, work);
    recorder_.forget_all_but(0);
    owes_full_version_ = false;
    return report;
  }

  std::function<Report()> plan_upload(Shipment& shipment, Work& work) {
    must_drain_ = work.team.any(!shipment.delta || sender_->wants_anchor(), work.deadline);
    if (must_drain_ && !recorder_.has_snapshot()) {
      // The upload reads the trainer's own weights, so they are not done with until it ends.
      outbox_.wait(0, work.deadline);
      return [report = send_now(shipment, work)] { return report; };
    }
    if (must_drain_) shipment.edition = recorder_.edition();
    shipment.division = recorder_.division();
    return [this, cargo = std::make_shared<Shipment>(std::move(shipment))] {
      Work background = make_work({});
      Report report;
      background.as_team("upload a version", [&] { report = sender_->send(*cargo, background); });
      if (cargo->kind == VersionKind::kAnchor) owes_full_version_ = false;
      return report;
    };
  }

  Shipment read(Source& weights, const PublishOptions& options, bool is_async, Work& work) {
    const BusMeter meter;
    require_valid_metadata(options.metadata);
    Shipment shipment{.metadata = options.metadata};
    if (options.side_files) {
      if (!is_folder(*options.side_files)) fail_io("list", *options.side_files, ENOENT);
      shipment.side_files = read_side_files(*options.side_files);
    }
    const bool is_idle =
        make_room(is_async && !options.full ? Outbox::kDepth - 1 : 0, work.deadline);
    const ManifestPtr tip = is_idle ? sender_->tip(work) : nullptr;
    const bool is_full = work.team.any(options.full || owes_full_version_, work.deadline);
    const Seconds start = options_.runtime->now();
    const bool knows_tip =
        !is_full && recorder_.edition() && (!is_idle || (tip && recorder_.return_to(tip->digest)));
    const auto stream = !knows_tip && tip ? schema_of(*tip, is_full, work.deadline) : nullptr;
    if (knows_tip || stream)
      choose_names(weights, knows_tip ? recorder_.edition()->schema() : *stream);
    recorder_.share_out(weights, work);
    if (!work.team.any(!knows_tip || !recorder_.edition(), work.deadline)) {
      // While an earlier version is on its way, the link is busy and the next number is unsure.
      const Deadline uploading = is_async ? Deadline({}, options_.runtime) : work.deadline;
      shipment.delta = recorder_.record_change(
          weights, is_idle ? sender_->start_upload(true, uploading, work) : nullptr, work);
    } else {
      start_afresh(weights, is_full, work);
      if (is_full) shipment.kind = VersionKind::kAnchor;
    }
    shipment.encode_time = options_.runtime->now() - start;
    shipment.device_use = meter.use() += recorder_.take_tracker_use();
    shipment.warning = recorder_.take_warning();
    return shipment;
  }

  void start_afresh(Source& weights, bool is_full, Work& work) {
    make_room(0, work.deadline);
    const ManifestPtr tip = sender_->tip(work);
    const auto stream = tip ? schema_of(*tip, is_full, work.deadline) : nullptr;
    recorder_.start_from(weights, stream.get(), is_full, work);
    owes_full_version_ = is_full;
  }

  // A full version writes the schema again, so it mends a damaged one.
  std::shared_ptr<const Schema> schema_of(const Manifest& tip, bool is_full,
                                          const Deadline& deadline) {
    std::shared_ptr<const Schema> schema;
    const std::exception_ptr fault = catch_damage([&] { schema = sender_->schema(tip, deadline); });
    if (fault && !is_full) std::rethrow_exception(fault);
    return schema;
  }

  // `overlap` is how many uploads may go on. Returns whether no upload is under way, so that this
  // thread may use the sender.
  bool make_room(std::size_t overlap, const Deadline& deadline) {
    std::size_t unfinished = outbox_.wait(must_drain_ ? 0 : overlap, deadline);
    must_drain_ = outbox_.take_any_failed();
    if (must_drain_) {
      unfinished = outbox_.wait(0, deadline);
      outbox_.take_any_failed();
      must_drain_ = false;
    } else if (unfinished > 0) {
      recorder_.forget_all_but(unfinished);
    }
    outbox_.report_failure();
    return unfinished == 0;
  }

  const PublisherOptions options_;
  const pid_t process_ = ::getpid();
  Turnstile turnstile_;
  Recorder recorder_;
  std::optional<Sender> sender_;
  bool must_drain_ = false;  // An upload reads the snapshot, or one has failed.
  std::atomic<bool> owes_full_version_ = false;
  std::uint64_t publishes_ = 0;
  bool is_closed_ = false;
  Outbox outbox_;  // Last, so that its thread ends before what it uses.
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

void Publisher::close(const CallOptions& call) {
  impl_->close(call);
}

}  // namespace sparsesync
