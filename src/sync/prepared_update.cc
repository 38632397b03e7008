#include "sync/prepared_update.h"

#include "base/fail.h"

namespace sparsesync {

PreparedUpdate::PreparedUpdate(std::shared_ptr<LiveWeights> live, StagedVersion staged,
                               std::uint64_t bytes, bool undoable, const DeviceUse& device_use)
    : live_(std::move(live)),
      staged_(std::move(staged.staged)),
      before_(live_->held()),
      after_(std::move(staged.result)),
      generation_(live_->generation),
      info_{after_.manifest->version,
            after_.manifest->digest,
            after_.manifest->metadata,
            std::move(staged.changed_tensors),
            bytes,
            undoable,
            device_use.backend(),
            device_use.bus_bytes},
      load_(std::move(staged.load)),
      reads_mirror_(load_ || (staged.reads_copy && !staged_->is_undoable())) {}

void PreparedUpdate::commit(const CallOptions& call) {
  Work work = live_->make_work(1, call);
  const Turnstile::Turn turn(live_->turnstile, work.deadline);
  work.team.meet(fmt::format("commit version {}", info_.version), work.deadline);
  commit_in_turn(call, work);
}

void PreparedUpdate::undo(const CallOptions& call) {
  Work work = live_->make_work(1, call);
  const Turnstile::Turn turn(live_->turnstile, work.deadline);
  work.as_team(fmt::format("undo version {}", info_.version), [&] {
    require_newest("undo");
    if (!is_committed_ || info_.undoable) return;
    fail<UnsupportedError>(
        "version {} {} to undo. Sync to the version before it.", info_.version,
        load_ ? "went through the loader, and has no patch" : "changed too much");
  });
  if (is_committed_) write(Direction::kBackward, call, work);
}

void PreparedUpdate::commit_in_turn(const CallOptions& call, Work& work) {
  std::optional<Mirror::Unlocker> mirror_held;
  work.team.together(work.deadline, [&] {
    require_newest("commit");
    if (reads_mirror_ && !is_committed_)
      mirror_held.emplace(live_->mirror->lock_at(*after_.manifest));
  });
  if (!is_committed_) write(Direction::kForward, call, work);
}

void PreparedUpdate::require_newest(std::string_view verb) const {
  if (generation_ == live_->generation) return;
  fail<ConflictError>("cannot {} version {}: the weights have moved on since. {}", verb,
                      info_.version,
                      is_committed_ ? "Sync to the version that you want." : "Prepare again.");
}

// If it fails on any rank, the others take theirs back where they can, and none has a version.
void PreparedUpdate::write(Direction direction, const CallOptions& call, Work& work) {
  const bool is_forward = direction == Direction::kForward;
  const int threads = live_->options.threads;
  const BusMeter meter;
  live_->disprove();
  std::exception_ptr failure;
  try {
    is_forward ? staged_->commit(threads) : staged_->undo(threads);
    if (load_) load_(after_);
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    // The clock starts again, because a write never stops for it.
    work.team.together(Deadline({call.timeout}, live_->options.runtime), [&] {
      if (failure) std::rethrow_exception(failure);
    });
  } catch (...) {
    if (!failure && is_forward && staged_->is_undoable() && !load_) staged_->undo(threads);
    throw;
  }
  live_->hold(is_forward ? after_ : before_);
  generation_ = live_->generation;
  is_committed_ = is_forward;
  // An engine's first update does all its work in the commit.
  if (meter.use().has_computed) info_.backend = meter.use().backend();
  info_.bus_bytes += meter.use().bus_bytes;
}

}  // namespace sparsesync
