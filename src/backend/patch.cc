#include "backend/patch.h"

#include <algorithm>
#include <atomic>
#include <deque>

#include "backend/cuda/queue.h"
#include "base/raw.h"

namespace sparsesync {
namespace {

constexpr std::size_t kPatchesPerWrite = 64;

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
  const std::size_t shard = std::visit([](const auto& patch) { return patch.shard; }, chunk);
  changed_shards_.insert(changed_shards_.end(), shard);
  if (is_complete_ || is_essential_[shard]) keep(std::move(chunk));
  expect(0);
}

void Patch::expect(std::uint64_t more_bytes) {
  if (!is_complete_ || bytes_ + more_bytes <= budget_bytes_) return;
  is_complete_ = false;
  keep_only(is_essential_, true);
}

void Patch::drop(const std::vector<bool>& is_dropped) {
  std::erase_if(changed_shards_, [&](std::size_t shard) { return is_dropped[shard]; });
  keep_only(is_dropped, false);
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

void Patch::keep_only(const std::vector<bool>& marks, bool mark) {
  bytes_ = 0;
  for (BlockPatch& patch : std::exchange(on_host_, {})) {
    if (marks[patch.shard] == mark) keep(std::move(patch));
  }
  for (const auto& [device, table] : std::exchange(on_devices_, {})) {
    for (const cuda::DevicePatch& patch : table.patches()) {
      if (marks[patch.shard] == mark) keep(patch);
    }
  }
}

void Patch::lay_out(const Source& target) {
  for (auto& [device, table] : on_devices_) table.lay_out(*device, target, on_host_);
}

std::uint64_t Patch::write(Target& target, Direction direction, ThreadPool& pool) {
  lay_out(target);
  std::deque<cuda::Queue> queues;
  std::vector<const std::uint32_t*> flags;
  for (const auto& [device, table] : on_devices_) {
    flags.push_back(table.start_write(queues.emplace_back(*device), direction));
  }
  std::uint64_t foreign = write_on_host(on_host_, target, direction, pool);
  for (std::size_t i = 0; i < queues.size(); ++i) {
    queues[i].wait();
    foreign += *flags[i];
  }
  return foreign;
}

}  // namespace sparsesync
