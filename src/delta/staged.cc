#include "delta/staged.h"

#include <utility>

#include "base/fail.h"

namespace sparsesync {
namespace {

constexpr std::uint64_t kSmallestBudgetBytes = 256 * limits::kMiB;

}  // namespace

Staged::Staged(Target& target, std::shared_ptr<const Schema> schema, const Schema* only,
               const Sides& sides, std::optional<std::uint64_t> patch_bytes, Share share)
    : target_(target),
      schema_(std::move(schema)),
      shards_(target.shards()),
      layout_(target, *schema_, only, share),
      budget_bytes_(patch_bytes.value_or(std::max(kSmallestBudgetBytes, bytes_in(shards_) / 10))),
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
    if (first != tensor) ties_[tensor] = first;
    if (first != tensor || overlaps(tensor)) shared_[first];
  }
  if (only == nullptr) {
    tensors_ = schema_->all();
  } else {
    for (const TensorSpec& tensor : only->tensors())
      tensors_.push_back(schema_->find(tensor.name).value());
  }
}

std::vector<std::size_t> Staged::own(std::vector<std::size_t> tensors) const {
  std::erase_if(tensors, [&](std::size_t tensor) { return !owns(tensor); });
  return tensors;
}

void Staged::require_ties_hold(const TensorDigests& wanted) const {
  for (const auto& [tensor, first] : ties_) {
    if (wanted[tensor] == wanted[first]) continue;
    fail<MismatchError>(
        "tensors {} and {} share memory here, but are to get different values. Untie them.",
        quote((*schema_)[first].name), quote((*schema_)[tensor].name));
  }
}

TensorDigests Staged::measure(Work& work) {
  const std::vector<std::size_t> mine = own(tensors_);
  Sums sums{sum_parts(layout_, held_parts(layout_, mine), work)};
  remember_shared(sums, mine);
  return digests_of(std::move(sums.live), &Sums::live, tensors_, work);
}

// A second name is not read again, and may be asked about when the first is not.
void Staged::remember_shared(const Sums& sums, std::span<const std::size_t> tensors) {
  for (auto& [tensor, kept] : shared_) {
    if (std::binary_search(tensors.begin(), tensors.end(), tensor)) kept = {};
  }
  for (const auto kind : {&Sums::live, &Sums::result}) {
    for (const PartSum& part : sums.*kind) {
      if (shared_.contains(part.tensor)) (shared_[part.tensor].*kind).push_back(part);
    }
  }
}

TensorDigests Staged::digests_of(std::vector<PartSum> sums, std::vector<PartSum> Sums::*kind,
                                 std::span<const std::size_t> tensors, Work& work) const {
  for (const auto& [tensor, first] : ties_) {
    for (const PartSum& part : shared_.at(first).*kind) sums.emplace_back(part).tensor = tensor;
  }
  return add_up_some(*schema_, tensors, gather_sums(std::move(sums), *schema_, work));
}

// Such a tensor keeps its patch whatever the budget: writing its neighbour spoils its old values.
bool Staged::overlaps(std::size_t tensor) const {
  const std::vector<std::size_t>& mine = layout_.shards(tensor);
  return std::any_of(mine.begin(), mine.end(),
                     [&](std::size_t shard) { return shards_[shard].overlaps; });
}

std::uint64_t Staged::least_patch_bytes(const Chain& chain, const Part& part,
                                        const ReplayHooks& hooks) const {
  const std::size_t width = cell_bytes((*schema_)[part.tensor].dtype);
  const std::uint64_t dense = 2 * volume(part.box.extent) * width;
  if (chain.starts[part.tensor].origin != Origin::kLive) return hooks.base_is_near ? 0 : dense;
  if (chain.starts[part.tensor].first_delta >= chain.deltas.size()) return 0;
  const auto likely = static_cast<std::uint64_t>(hooks.changed_share * static_cast<double>(dense));
  // The changes of a split tensor may all be another rank's.
  const std::uint64_t changed =
      layout_.is_split(part.tensor) ? 0 : chain.deltas.back()->changed(part.tensor);
  return std::clamp(changed * (4 + 2 * width), std::min(likely, dense), dense);
}

template <typename Predicate>
void Staged::drop_patches_of(Predicate is_dropped) {
  patch_.drop_shards([&](std::size_t shard) { return is_dropped(tensor_of_shard_[shard]); });
}

void Staged::give_up_patches() {
  undoable_ = false;
  drop_patches_of([&](std::size_t tensor) { return !overlaps(tensor); });
}

Staged::Sums Staged::make_patches(const Chain& chain, std::span<const Part> parts, Work& work,
                                  const ReplayHooks& hooks) {
  const auto keep = [&](std::size_t tensor, ChunkPatch chunk) {
    is_changed_[tensor] = true;
    if (!undoable_ && !overlaps(tensor)) return;
    patch_.add(std::move(chunk));
    if (undoable_ && patch_.bytes() > budget_bytes_) give_up_patches();
  };
  const std::vector<ReplayedPart> replayed =
      backend().replay({chain, layout_, "verifying the update", hooks, keep}, parts, work);
  Sums sums;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    sums.live.push_back({parts[i].tensor, parts[i].box, replayed[i].live_sum});
    sums.result.push_back(
        {parts[i].tensor, parts[i].box, replayed[i].new_sum, replayed[i].is_sound});
  }
  return sums;
}

std::vector<std::size_t> Staged::add(Chain chain, const std::vector<std::size_t>& tensors,
                                     Work& work, const ReplayHooks& hooks) {
  replay(std::move(chain), tensors, work, hooks);
  return verify(tensors, work);
}

void Staged::replay(Chain chain, const std::vector<std::size_t>& tensors, Work& work,
                    const ReplayHooks& hooks) {
  const std::vector<std::size_t> mine = own(tensors);
  std::vector<Part> parts = held_parts(layout_, mine);
  std::uint64_t least_bytes = patch_.bytes();
  for (const Part& part : parts) least_bytes += least_patch_bytes(chain, part, hooks);
  if (least_bytes > budget_bytes_) give_up_patches();

  replayed_ = make_patches(chain, parts, work, hooks);
  remember_shared(replayed_, mine);
  legs_.push_back({std::move(chain), std::move(parts)});
  patch_.lay_out(target_);
}

std::vector<std::size_t> Staged::verify(const std::vector<std::size_t>& tensors, Work& work) {
  Sums sums = std::move(replayed_);
  const Leg& leg = legs_.back();
  const TensorDigests live = digests_of(std::move(sums.live), &Sums::live, tensors, work);
  const TensorDigests reached = digests_of(sums.result, &Sums::result, tensors, work);
  std::vector<std::size_t> failed;
  for (const std::size_t tensor : tensors) {
    live_digests_[tensor] = live[tensor];
    if (reached[tensor] == leg.chain.digests[tensor]) continue;
    failed.push_back(tensor);
    is_changed_[tensor] = false;
  }
  if (!failed.empty()) drop_patches_of([&](std::size_t tensor) { return !is_changed_[tensor]; });
  keep_changed_parts(sums.result);
  return failed;
}

Staged::Sums Staged::take_from(std::shared_ptr<const Base> copy, bool is_near, Work& work) {
  const std::vector<Start> starts(schema_->size(), {Origin::kBase});
  replay({schema_, {}, starts, std::move(copy)}, tensors_, work, {.base_is_near = is_near});
  keep_changed_parts(replayed_.result);
  return std::move(replayed_);
}

void Staged::keep_changed_parts(const std::vector<PartSum>& results) {
  Leg& leg = legs_.back();
  std::vector<Part> parts = std::exchange(leg.parts, {});
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!is_changed_[parts[i].tensor] || overlaps(parts[i].tensor)) continue;
    leg.parts.push_back(std::move(parts[i]));
    leg.sums.push_back(results[i].sum);
  }
}

std::vector<std::size_t> Staged::changed_tensors() const {
  std::vector<bool> is_changed = is_changed_;
  for (const auto& [tensor, first] : ties_) is_changed[tensor] = is_changed[first];
  std::vector<std::size_t> changed;
  for (std::size_t tensor = 0; tensor < is_changed.size(); ++tensor) {
    if (is_changed[tensor]) changed.push_back(tensor);
  }
  return changed;
}

}  // namespace sparsesync
