#include "stream/writer.h"

#include "base/fail.h"
#include "format/frame.h"
#include "stream/objects.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

constexpr int kEpochTries = 64;

void require_no_foreign_index(StreamReader& reader, const Deadline& deadline) {
  const std::optional<Buffer> index = reader.get_record(keys::kIndex, deadline);
  if (!index || starts_with_frame(*index, FrameKind::kIndex)) return;
  fail<ConflictError>("{} is not a stream's, and would be replaced. Choose another location.",
                      describe_object(reader.store(), keys::kIndex));
}

}  // namespace

StreamWriter::StreamWriter(StreamReader& reader, bool resume, const Deadline& deadline)
    : reader_(reader),
      store_(reader.store()),
      resume_(resume),
      stream_(deadline.runtime().random()) {
  const auto read_head = [&] {
    return with_retries(deadline, [&](bool) { return reader.head(deadline); });
  };
  tip_ = read_head();
  if (tip_ && !resume) {
    fail<ConflictError>(
        "{} holds a stream already, at version {}. Pass resume to continue it, or choose another "
        "location.",
        quote(store_.name()), tip_->version);
  }
  if (!tip_) require_no_foreign_index(reader, deadline);
  const std::vector<std::uint64_t> epochs = list_numbers(store_, keys::kEpochs, deadline);
  if (!epochs.empty()) epoch_ = epochs.back();
  // A writer that starts a stream shares the newest epoch, so that it fences out nobody: of two
  // that start at once, the first to commit goes on.
  while (resume) {
    claim_epoch(deadline);
    tip_ = read_head();
    if (!tip_ || tip_->epoch < epoch_) break;
    epoch_ = tip_->epoch;
  }
  if (tip_) stream_ = tip_->stream;
  try_writes(deadline);
}

void StreamWriter::claim_epoch(const Deadline& deadline) {
  for (int tries = 0; tries < kEpochTries; ++tries) {
    ++epoch_;
    deadline.check("taking over the stream");
    if (store_.create(keys::numbered(keys::kEpochs, epoch_), make_epoch_record(epoch_),
                      deadline.for_waiting())) {
      return;
    }
  }
  give_up("other publishers keep taking it over");
}

void StreamWriter::try_writes(const Deadline& deadline) {
  const std::string key = keys::numbered(keys::kEpochs, epoch_);
  const Buffer record = make_epoch_record(epoch_);
  if (!resume_) store_.create(key, record, deadline.for_waiting());
  store_.put(key, record, deadline.for_waiting());
  if (store_.create(key, record, deadline.for_waiting())) {
    fail<UnsupportedError>(
        "{} let an object be created twice, so it cannot keep two publishers apart. Use a store "
        "that has create-if-absent.",
        quote(store_.name()));
  }
}

Attempt StreamWriter::start_attempt(bool is_delta, Runtime& runtime) {
  if (is_delta && std::exchange(owns_expected_attempt_, false)) return expected_attempt(*tip_);
  return {next_version(), false, runtime.random()};
}

void StreamWriter::settle(const Deadline& deadline) {
  if (conflict_) throw ConflictError(*conflict_);
  if (!is_in_doubt_) return;
  const ManifestPtr head = reader_.head(deadline);
  if (head && (!tip_ || head->checksum != tip_->checksum)) take_over(head);
  is_in_doubt_ = false;
}

void StreamWriter::require_in_charge(const Deadline& deadline) {
  settle(deadline);
  if (reader_.get_record(keys::numbered(keys::kEpochs, epoch_ + 1), deadline)) {
    give_up("another publisher has resumed it");
  }
  if (!tip_) return;
  const std::string key = keys::numbered(keys::kManifests, tip_->version);
  with_retries(deadline, [&](bool) {
    const std::optional<Buffer> frame = reader_.get_record(key, deadline);
    if (!frame) {
      fail<NotFoundError>("{} is gone: the stream was deleted. Start a new publisher.",
                          describe_object(store_, key));
    }
    const Manifest found = parse_manifest(*frame, tip_->version, describe_object(store_, key));
    if (found.checksum != tip_->checksum) give_up("another run has reused the location");
  });
}

bool StreamWriter::append(Manifest manifest, std::uint64_t cost, Upload& upload,
                          const Deadline& deadline) {
  const bool is_delta = manifest.kind == VersionKind::kDelta;
  manifest.stream = stream_;
  manifest.version = manifest.data.attempt.version;
  manifest.epoch = epoch_;
  manifest.time = deadline.runtime().wall_time().count();
  manifest.parent = tip_ ? tip_->checksum : 0;
  manifest.root = is_delta ? tip_->root : manifest.version;
  manifest.replay_bytes = is_delta ? tip_->replay_bytes + cost : 0;
  const Buffer frame = make_record(manifest);
  const std::string key = keys::numbered(keys::kManifests, manifest.version);
  const std::string what = describe_object(store_, key);
  require_in_charge(deadline);

  is_in_doubt_ = true;
  upload.set_kept(true);
  std::optional<Buffer> stored = frame;
  if (!store_.create(key, frame, deadline.for_waiting())) {
    // A store that retries may have lost to its own first try.
    stored = reader_.get_record(key, deadline);
    if (!stored) fail<StoreError>("{} exists, but cannot be read yet. Publish again.", what);
  }
  auto winner = std::make_shared<const Manifest>(parse_manifest(*stored, manifest.version, what));
  // A writer that lost may be behind by more than this one version.
  is_in_doubt_ = stored != frame;
  upload.set_kept(stored == frame);
  take_over(std::move(winner));
  return stored == frame;
}

void StreamWriter::take_over(ManifestPtr manifest) {
  const bool is_own = manifest->stream == stream_ && manifest->epoch == epoch_;
  const bool is_predecessors =
      resume_ && manifest->epoch < epoch_ && (!tip_ || manifest->stream == stream_);
  if (!is_own && !is_predecessors) {
    give_up(fmt::format("another publisher has committed version {}", manifest->version));
  }
  stream_ = manifest->stream;
  owns_expected_attempt_ = is_own && manifest->version >= next_version();
  tip_ = std::move(manifest);
  reader_.set_head(tip_);
}

void StreamWriter::give_up(std::string_view why) {
  conflict_ = fmt::format("this publisher may no longer write to {}: {}. Stop it.",
                          quote(store_.name()), why);
  throw ConflictError(*conflict_);
}

}  // namespace sparsesync
