#include "base/fail.h"
#include "delta/part_sums.h"
#include "delta/staged.h"

// The half of Staged that writes. It exchanges nothing with other ranks.
namespace sparsesync {
namespace {

[[noreturn]] void fail_overwritten(std::string_view when) {
  fail<MismatchError>("something else wrote to the weights {}. Sync again to repair them.", when);
}

}  // namespace

void Staged::commit(int threads) {
  transact(Direction::kForward, threads);
}

void Staged::undo(int threads) {
  transact(Direction::kBackward, threads);
}

void Staged::transact(Direction direction, int threads) {
  const bool is_forward = direction == Direction::kForward;
  bool has_written = false;
  target_.begin(undoable_);
  // Only now, since the target may have moved to where it allows no concurrent writes.
  Work work(target_.allows_concurrent_writes() && !has_overlaps_ ? threads : 1, Deadline());
  try {
    if (target_.shards() != shards_) {
      fail<MismatchError>("the tensors changed names, shapes or ties after prepare. Sync again.");
    }
    has_written = true;
    if (patch_.write(target_, direction, work.pool) != 0) {
      fail_overwritten(is_forward ? "between prepare and commit" : "after the commit");
    }
    for (const Leg& leg : legs_) {
      if (!undoable_) write_leg(leg, work);
    }
    if (has_overlaps_ && is_forward) verify_overlaps(work);
    target_.finish();
  } catch (...) {
    try {
      if (has_written && undoable_) {
        patch_.write(target_, is_forward ? Direction::kBackward : Direction::kForward, work.pool);
      }
    } catch (...) {
      // The first failure is the one to report.
    }
    target_.abort();
    throw;
  }
}

void Staged::write_leg(const Leg& leg, Work& work) {
  const std::vector<ReplayedPart> written = backend().replay(
      {leg.chain, layout_, "writing the update", {}, {}, &target_}, leg.parts, work);
  for (std::size_t i = 0; i < written.size(); ++i) {
    if (written[i].is_sound && written[i].new_sum == leg.sums[i]) continue;
    fail_overwritten("between prepare and commit");
  }
}

void Staged::verify_overlaps(Work& work) const {
  std::vector<Part> parts;
  std::vector<Sum> wanted;
  for (const auto& [tensor, sums] : shared_) {
    if (!overlaps(tensor)) continue;
    for (const PartSum& part : sums.result) {
      parts.push_back({tensor, part.box});
      wanted.push_back(part.sum);
    }
  }
  const std::vector<PartSum> found = sum_parts(layout_, parts, work);
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (found[i].sum == wanted[i]) continue;
    fail<MismatchError>("tensor {} shares memory with another that gets other values. Untie them.",
                        quote((*schema_)[found[i].tensor].name));
  }
}

}  // namespace sparsesync
