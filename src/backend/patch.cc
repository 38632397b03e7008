#include "backend/patch.h"

#include <algorithm>
#include <atomic>
#include <deque>

#include "backend/cuda/queue.h"
#include "base/raw.h"
#include "sparsesync/error.h"

namespace sparsesync {
namespace {

constexpr std::size_t kPatchesPerWrite = 64;

std::size_t shard_of(const ChunkPatch& chunk) {
  return std::visit([](const auto& patch) { return patch.shard; }, chunk);
}

std::uint64_t write_on_host(std::span<const BlockPatch> patches, Target& target,
                            Direction direction, ThreadPool& pool) {
  if (pool.size() == 1) return target.write(patches, direction);
  std::atomic<std::uint64_t> foreign = 0;
  pool.run(divide_up(patches.size(), kPatchesPerWrite), [&](std::size_t batch) {
    const auto rest = patches.subspan(batch * kPatchesPerWrite);
    foreign += target.write(rest.first(std::min(rest.size(), kPatchesPerWrite)), direction);
  });
  return foreign;
}

}  // namespace

Patch::Patch(std::uint64_t budget_bytes, std::vector<bool> is_essential)
    : budget_bytes_(budget_bytes), is_essential_(std::move(is_essential)) {}

void Patch::add(ChunkPatch chunk) {
  const std::size_t shard = shard_of(chunk);
  changed_shards_.insert(changed_shards_.end(), shard);
  is_complete_ || is_essential_[shard] ? keep(std::move(chunk)) : spill(chunk);
  expect(0);
}

void Patch::expect(std::uint64_t more_bytes) {
  if (!is_complete_ || bytes_ + more_bytes <= budget_bytes_) return;
  is_complete_ = false;
  for (ChunkPatch& chunk : take_all()) add(std::exchange(chunk, {}));
}

void Patch::drop(const std::vector<bool>& is_dropped) {
  std::erase_if(changed_shards_, [&](std::size_t shard) { return is_dropped[shard]; });
  if (spilled_) spilled_->drop(is_dropped);
  for (ChunkPatch& chunk : take_all()) {
    if (!is_dropped[shard_of(chunk)]) keep(std::move(chunk));
  }
}

bool Patch::changes_any(std::span<const std::size_t> shards) const {
  return std::ranges::any_of(shards,
                             [&](std::size_t shard) { return changed_shards_.contains(shard); });
}

void Patch::keep(ChunkPatch chunk) {
  bytes_ += memory_bytes(chunk);
  if (auto* patch = std::get_if<cuda::DevicePatch>(&chunk)) {
    cuda::PatchTable& table = on_devices_[&patch->memory->device];
    table.add(std::move(*patch));
  } else {
    on_host_.push_back(std::get<BlockPatch>(std::move(chunk)));
  }
}

void Patch::spill(const ChunkPatch& chunk) {
  if (!spilled_) return;
  const auto* on_device = std::get_if<cuda::DevicePatch>(&chunk);
  const BlockPatch downloaded = on_device != nullptr ? download_patch(*on_device) : BlockPatch();
  try {
    spilled_->add(on_device != nullptr ? downloaded : std::get<BlockPatch>(chunk));
  } catch (const Error&) {
    // A longer pause is better than no update.
    spilled_.reset();
  }
}

std::vector<ChunkPatch> Patch::take_all() {
  std::vector<ChunkPatch> all;
  bytes_ = 0;
  std::ranges::move(std::exchange(on_host_, {}), std::back_inserter(all));
  for (const auto& [device, table] : std::exchange(on_devices_, {})) {
    std::ranges::copy(table.patches(), std::back_inserter(all));
  }
  return all;
}

void Patch::lay_out(const Source& target) {
  if (spilled_) spilled_->load_pages();
  lay_out_tables(target);
}

void Patch::lay_out_tables(const Source& target) {
  for (auto& [device, table] : on_devices_) table.lay_out(*device, target, on_host_);
}

std::uint64_t Patch::write(Target& target, Direction direction, ThreadPool& pool) {
  lay_out_tables(target);
  std::deque<cuda::Queue> queues;
  std::vector<const std::uint32_t*> flags;
  for (const auto& [device, table] : on_devices_) {
    flags.push_back(table.start_write(queues.emplace_back(*device), direction));
  }
  std::uint64_t foreign = write_on_host(on_host_, target, direction, pool);
  if (spilled_) foreign += spilled_->write(target, pool);
  for (std::size_t i = 0; i < queues.size(); ++i) {
    queues[i].wait();
    foreign += *flags[i];
  }
  return foreign;
}

}  // namespace sparsesync
