#include "delta/staged.h"

#include <atomic>
#include <map>

#include "base/fail.h"
#include "delta/intake.h"
#include "tensor/patch.h"

namespace sparsesync {
namespace {

constexpr std::uint64_t kSmallestBudgetBytes = 256 * limits::kMiB;
constexpr std::size_t kPatchesPerWrite = 64;

[[noreturn]] void fail_overwritten(std::string_view when) {
  fail<MismatchError>("something else wrote to the weights {}. Sync again to repair them.", when);
}

}  // namespace

Staged::Staged(Target& target, std::shared_ptr<const Schema> schema, const Schema* only,
               const Sides& sides, std::optional<std::uint64_t> patch_bytes)
    : target_(target),
      schema_(std::move(schema)),
      shards_(target.shards()),
      layout_(target, *schema_, only),
      budget_bytes_(
          patch_bytes.value_or(std::max(kSmallestBudgetBytes, schema_->dense_bytes() / 10))),
      tensor_of_shard_(shards_.size()),
      live_digests_(schema_->size()),
      is_changed_(schema_->size()) {
  layout_.differences().require_none(sides);
  std::map<std::size_t, std::size_t> first_in_memory;
  for (const std::size_t tensor : layout_.held()) {
    for (const std::size_t shard : layout_.shards(tensor)) {
      tensor_of_shard_[shard] = tensor;
      if (shards_[shard].writable || volume(shards_[shard].box.extent) == 0) continue;
      fail<UnsupportedError>("tensor {} is read-only, or repeats its memory. Pass a writable copy.",
                             quote(shards_[shard].name));
    }
    has_overlaps_ = has_overlaps_ || overlaps(tensor);
    const std::optional<std::size_t> memory = layout_.memory_id(tensor);
    const std::size_t first =
        memory ? first_in_memory.emplace(*memory, tensor).first->second : tensor;
    if (first == tensor) {
      tensors_.push_back(tensor);
    } else {
      ties_.push_back({tensor, first});
    }
  }
}

void Staged::require_ties_hold(const TensorDigests& wanted) const {
  for (const Twin& tie : ties_) {
    if (wanted[tie.tensor] == wanted[tie.original]) continue;
    fail<MismatchError>(
        "tensors {} and {} share memory here, but are to get different values. Untie them.",
        quote((*schema_)[tie.original].name), quote((*schema_)[tie.tensor].name));
  }
}

TensorDigests Staged::measure(Work& work) const {
  TensorDigests digests = digest_tensors(layout_, tensors_, work);
  for (const Twin& tie : ties_) digests[tie.tensor] = digests[tie.original];
  return digests;
}

// Such a tensor keeps its patch whatever the budget: writing its neighbour spoils its old values.
bool Staged::overlaps(std::size_t tensor) const {
  const std::vector<std::size_t>& mine = layout_.shards(tensor);
  return std::any_of(mine.begin(), mine.end(),
                     [&](std::size_t shard) { return shards_[shard].overlaps; });
}

std::uint64_t Staged::least_patch_bytes(const Chain& chain, std::size_t tensor,
                                        double changed_share) const {
  const TensorSpec& spec = (*schema_)[tensor];
  const std::uint64_t dense = 2 * tensor_bytes(spec.dtype, spec.shape);
  if (chain.starts[tensor].origin != Origin::kLive) return dense;
  if (chain.starts[tensor].first_delta >= chain.deltas.size()) return 0;
  const auto likely = static_cast<std::uint64_t>(changed_share * static_cast<double>(dense));
  return std::clamp(chain.deltas.back()->changed(tensor) * (4 + 2 * cell_bytes(spec.dtype)),
                    std::min(likely, dense), dense);
}

template <typename Predicate>
void Staged::drop_patches_of(Predicate is_dropped) {
  std::erase_if(patches_,
                [&](const BlockPatch& patch) { return is_dropped(tensor_of_shard_[patch.shard]); });
  patch_bytes_ = 0;
  for (const BlockPatch& patch : patches_) patch_bytes_ += memory_bytes(patch);
}

void Staged::give_up_patches() {
  undoable_ = false;
  drop_patches_of([&](std::size_t tensor) { return !overlaps(tensor); });
}

std::vector<std::size_t> Staged::add(Chain chain, const std::vector<std::size_t>& tensors,
                                     Work& work, const ReplayHooks& hooks) {
  std::uint64_t least_bytes = patch_bytes_;
  for (const std::size_t tensor : tensors)
    least_bytes += least_patch_bytes(chain, tensor, hooks.changed_share);
  if (least_bytes > budget_bytes_) give_up_patches();

  std::vector<TilePatch> totals(tensors.size());
  map_chunks(
      *schema_, whole_parts(*schema_, tensors), work, "verifying the update",
      [&](const Chunk& tile) {
        std::optional<TilePatch> known = hooks.recall ? hooks.recall(chain, tile) : std::nullopt;
        return known ? std::move(*known) : make_tile_patch(chain, layout_, tile);
      },
      [&](const Chunk& tile, TilePatch& result) {
        TilePatch& total = totals[tile.part];
        total.live_sum += result.live_sum;
        total.new_sum += result.new_sum;
        total.decodes = total.decodes && result.decodes;
        if (!result.patches.empty()) is_changed_[tile.tensor] = true;
        if (!undoable_ && !overlaps(tile.tensor)) return;
        for (BlockPatch& patch : result.patches) {
          patch_bytes_ += memory_bytes(patch);
          patches_.push_back(std::move(patch));
        }
        if (undoable_ && patch_bytes_ > budget_bytes_) give_up_patches();
      },
      hooks.before_wave);

  std::vector<std::size_t> failed;
  Leg leg;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::size_t tensor = tensors[i];
    live_digests_[tensor] = tensor_digest(totals[i].live_sum);
    if (!totals[i].decodes || tensor_digest(totals[i].new_sum) != chain.digests[tensor]) {
      failed.push_back(tensor);
      is_changed_[tensor] = false;
    } else if (is_changed_[tensor] && !overlaps(tensor)) {
      leg.tensors.push_back(tensor);
    }
  }
  for (const Twin& tie : ties_) live_digests_[tie.tensor] = live_digests_[tie.original];
  if (!failed.empty()) drop_patches_of([&](std::size_t tensor) { return !is_changed_[tensor]; });
  wanted_digests_ = chain.digests;
  leg.chain = std::move(chain);
  legs_.push_back(std::move(leg));
  return failed;
}

std::vector<std::size_t> Staged::changed_tensors() const {
  std::vector<bool> is_changed = is_changed_;
  for (const Twin& tie : ties_) is_changed[tie.tensor] = is_changed[tie.original];
  std::vector<std::size_t> changed;
  for (std::size_t tensor = 0; tensor < is_changed.size(); ++tensor) {
    if (is_changed[tensor]) changed.push_back(tensor);
  }
  return changed;
}

void Staged::commit(int threads) {
  transact(Direction::kForward, threads);
}

void Staged::undo(int threads) {
  transact(Direction::kBackward, threads);
}

void Staged::transact(Direction direction, int threads) {
  const bool is_forward = direction == Direction::kForward;
  Work work(target_.allows_concurrent_writes() && !has_overlaps_ ? threads : 1, Deadline());
  bool has_written = false;
  target_.begin(undoable_);
  try {
    if (target_.shards() != shards_) {
      fail<MismatchError>("the tensors changed names, shapes or ties after prepare. Sync again.");
    }
    has_written = true;
    if (write(patches_, direction, work) != 0) {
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
        write(patches_, is_forward ? Direction::kBackward : Direction::kForward, work);
      }
    } catch (...) {
      // The first failure is the one to report.
    }
    target_.abort();
    throw;
  }
}

std::uint64_t Staged::write(std::span<const BlockPatch> patches, Direction direction, Work& work) {
  if (work.pool.size() == 1) return target_.write(patches, direction);
  std::atomic<std::uint64_t> foreign = 0;
  work.pool.run(divide_up(patches.size(), kPatchesPerWrite), [&](std::size_t batch) {
    const auto rest = patches.subspan(batch * kPatchesPerWrite);
    foreign += target_.write(rest.first(std::min(rest.size(), kPatchesPerWrite)), direction);
  });
  return foreign;
}

void Staged::write_leg(const Leg& leg, Work& work) {
  std::vector<Sum> sums(leg.tensors.size());
  std::atomic<bool> is_sound = true;
  map_chunks(
      *schema_, whole_parts(*schema_, leg.tensors), work, "writing the update",
      [&](const Chunk& tile) {
        const TilePatch result = make_tile_patch(leg.chain, layout_, tile);
        if (!result.decodes || target_.write(result.patches, Direction::kForward) != 0) {
          is_sound = false;
        }
        return result.new_sum;
      },
      [&](const Chunk& tile, const Sum& sum) { sums[tile.part] += sum; });
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (tensor_digest(sums[i]) != leg.chain.digests[leg.tensors[i]]) is_sound = false;
  }
  if (!is_sound) fail_overwritten("between prepare and commit");
}

void Staged::verify_overlaps(Work& work) const {
  std::vector<std::size_t> shared;
  std::copy_if(tensors_.begin(), tensors_.end(), std::back_inserter(shared),
               [&](std::size_t tensor) { return overlaps(tensor); });
  const TensorDigests digests = digest_tensors(layout_, shared, work);
  for (const std::size_t tensor : shared) {
    if (digests[tensor] == wanted_digests_[tensor]) continue;
    fail<MismatchError>("tensor {} shares memory with another that gets other values. Untie them.",
                        quote((*schema_)[tensor].name));
  }
}

}  // namespace sparsesync
