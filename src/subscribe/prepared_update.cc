#include "subscribe/prepared_update.h"

#include "base/fail.h"
#include "base/scope_exit.h"
#include "delta/update_kind.h"

namespace sparsesync {

PreparedUpdate::PreparedUpdate(std::shared_ptr<SubscriberState> state, Preparation prepared,
                               UpdateInfo info)
    : state_(std::move(state)),
      prepared_(std::move(prepared)),
      before_(state_->position()),
      generation_(state_->generation),
      info_(std::move(info)) {
  const Manifest& target = *prepared_.position.manifest;
  info_.version = target.version;
  info_.digest = target.digest;
  info_.metadata = target.metadata;
  info_.changed_tensors = std::move(prepared_.changed_tensors);
  info_.warning = std::exchange(state_->warning, {});
  const std::optional<LostVersion>& lost = state_->lost();
  if (lost && lost->manifest->schema == target.schema) {
    info_.kind = UpdateKind::kRepair;
    info_.repaired_tensors = lost->overwritten;
  } else {
    const std::optional<Position>& from = before_ ? before_ : prepared_.found;
    info_.kind = kind_of_update(from ? std::optional(from->manifest->version) : std::nullopt,
                                target, prepared_.loads_most);
  }
}

void PreparedUpdate::commit(const CallOptions& options) {
  GroupCall call = state_->start_call(1, options);
  const CallLock lock(state_->mutex, call.deadline);
  call.ranks.begin_call(fmt::format("commit version {}", info_.version));
  commit_locked(options, call);
}

void PreparedUpdate::undo(const CallOptions& options) {
  GroupCall call = state_->start_call(1, options);
  const CallLock lock(state_->mutex, call.deadline);
  call.run(fmt::format("undo version {}", info_.version), [&] {
    require_newest("undo");
    if (!is_committed_ || info_.undoable) return;
    fail<UnsupportedError>(
        "version {} {} to undo. Sync to the version before it.", info_.version,
        prepared_.load ? "went through the loader, and has no patch" : "changed too much");
  });
  if (is_committed_) write(Direction::kBackward, options, call);
}

void PreparedUpdate::commit_locked(const CallOptions& options, GroupCall& call) {
  MirrorLock mirror_lock;
  call.ranks.all_or_none([&] {
    require_newest("commit");
    if (!is_committed_) mirror_lock = hold_copy();
  });
  if (!is_committed_) write(Direction::kForward, options, call);
}

MirrorLock PreparedUpdate::hold_copy() const {
  const Manifest& version = *prepared_.position.manifest;
  if (prepared_.reads_mirror) return state_->mirror->hold_at(version);
  if (prepared_.private_copy && !state_->private_copy.is_at(*prepared_.private_copy, version)) {
    fail<ConflictError>(
        "cannot commit version {}: another has been prepared since, and the private copy has moved "
        "on. Prepare again.",
        info_.version);
  }
  return {};
}

std::shared_ptr<TensorReader> PreparedUpdate::open_tensors(const CallOptions& options) const {
  const Position& position = prepared_.position;
  if (prepared_.reads_mirror) return read_from_copy(state_->mirror->open(position.schema));
  if (prepared_.private_copy) return read_from_copy(prepared_.private_copy);
  return read_from_stream(state_->client, position, state_->options,
                          {options.timeout, options.stop});
}

void PreparedUpdate::load_engine(const CallOptions& options) {
  StreamClient& client = *state_->client;
  const ScopeExit frees_downloads([&] { client.forget_all_but(info_.version); });
  const std::uint64_t bytes_before = client.reader().downloaded_bytes();
  state_->engine->load(prepared_.load.value(), open_tensors(options), prepared_.position,
                       state_->options.threads);
  info_.bytes += client.reader().downloaded_bytes() - bytes_before;
}

void PreparedUpdate::require_newest(std::string_view verb) const {
  if (generation_ == state_->generation) return;
  fail<ConflictError>("cannot {} version {}: the weights have moved on since. {}", verb,
                      info_.version,
                      is_committed_ ? "Sync to the version that you want." : "Prepare again.");
}

// If it fails on any rank, the others take theirs back where they can, and none has a version.
void PreparedUpdate::write(Direction direction, const CallOptions& options, GroupCall& call) {
  const bool is_forward = direction == Direction::kForward;
  const int threads = state_->options.threads;
  const BusMeter meter;
  const Seconds start = state_->options.runtime->now();
  state_->invalidate();
  bool has_written = false;
  try {
    call.ranks.all_or_none([&] {
      // The clock starts again, because a write never stops for it.
      const ScopeExit restarts(
          [&] { call.deadline = Deadline({options.timeout}, state_->options.runtime); });
      prepared_.write.write(direction, threads);
      if (prepared_.load) load_engine(options);
      has_written = true;
    });
  } catch (...) {
    if (has_written && is_forward && prepared_.write.is_undoable() && !prepared_.load) {
      prepared_.write.write(Direction::kBackward, threads);
    }
    throw;
  }
  state_->set_position(is_forward ? prepared_.position : before_);
  generation_ = state_->generation;
  is_committed_ = is_forward;
  if (is_forward) info_.commit_seconds = (state_->options.runtime->now() - start).count();
  // An engine's first update does all its work in the commit.
  if (meter.use().has_computed) info_.backend = meter.use().backend();
  info_.bus_bytes += meter.use().bus_bytes;
}

}  // namespace sparsesync
