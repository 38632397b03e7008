#include "delta/pending_write.h"

#include "base/fail.h"

namespace sparsesync {
namespace {

[[noreturn]] void fail_overwritten(std::string_view when) {
  fail<MismatchError>("something else wrote to the weights {}. Sync again to repair them.", when);
}

std::vector<Part> parts_of(const std::vector<PartSum>& sums) {
  std::vector<Part> parts;
  parts.reserve(sums.size());
  for (const PartSum& part : sums) parts.push_back({part.tensor, part.box});
  return parts;
}

}  // namespace

PendingWrite::PendingWrite(std::shared_ptr<const LiveWeights> live, Patch patch,
                           std::vector<Replay> replays)
    : live_(std::move(live)), patch_(std::move(patch)) {
  for (Replay& replay : replays) {
    for (PartSum& part : std::exchange(replay.results, {})) {
      if (live_->overlaps(part.tensor)) {
        overlapping_.push_back(std::move(part));
      } else if (!patch_.has_every_change() &&
                 patch_.changes_any(live_->map().shards(part.tensor))) {
        replay.results.push_back(std::move(part));
      }
    }
    if (!replay.results.empty()) replays_.push_back(std::move(replay));
  }
  patch_.lay_out(live_->target());
}

std::vector<std::size_t> PendingWrite::changed_tensors() const {
  const TensorMap& map = live_->map();
  std::vector<std::size_t> tensors = map.held();
  std::erase_if(tensors, [&](std::size_t tensor) {
    return !patch_.changes_any(map.shards(map.first_name(tensor)));
  });
  return tensors;
}

void PendingWrite::write(Direction direction, int threads) {
  const bool is_forward = direction == Direction::kForward;
  Target& target = live_->target();
  bool has_written = false;
  target.begin(is_undoable());
  // Only now, since the target may have moved to where it allows no concurrent writes.
  CallContext context(target.allows_concurrent_writes() && overlapping_.empty() ? threads : 1,
                      Deadline());
  try {
    if (target.shards() != live_->shards()) {
      fail<MismatchError>("the tensors changed names, shapes or ties after prepare. Sync again.");
    }
    has_written = true;
    if (patch_.write(target, direction, context.pool) != 0) {
      fail_overwritten(is_forward ? "between prepare and commit" : "after the commit");
    }
    for (const Replay& replay : replays_) write_replay(replay, context);
    if (!overlapping_.empty() && is_forward) verify_overlaps(context);
    target.finish();
  } catch (...) {
    try {
      if (has_written && is_undoable()) {
        patch_.write(target, is_forward ? Direction::kBackward : Direction::kForward, context.pool);
      }
    } catch (...) {
      // The first failure is the one to report.
    }
    target.abort();
    throw;
  }
}

void PendingWrite::write_replay(const Replay& replay, CallContext& context) const {
  const ReplayJob job{.chain = replay.chain,
                      .live = live_->map(),
                      .doing = "writing the update",
                      .target = &live_->target()};
  const std::vector<ReplayedPart> written = replay_parts(job, parts_of(replay.results), context);
  for (std::size_t i = 0; i < written.size(); ++i) {
    if (written[i].is_sound && written[i].new_sum == replay.results[i].sum) continue;
    fail_overwritten("between prepare and commit");
  }
}

void PendingWrite::verify_overlaps(CallContext& context) const {
  const std::vector<PartSum> found = sum_parts(live_->map(), parts_of(overlapping_), context);
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (found[i].sum == overlapping_[i].sum) continue;
    fail<MismatchError>("tensor {} shares memory with another that gets other values. Untie them.",
                        quote((*live_->schema())[found[i].tensor].name));
  }
}

}  // namespace sparsesync
