#include "backend/patch.h"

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

void Patch::add(ChunkPatch chunk) {
  bytes_ += memory_bytes(chunk);
  if (auto* patch = std::get_if<cuda::DevicePatch>(&chunk)) {
    cuda::PatchTable& table = on_devices_[&patch->memory->device];
    table.add(std::move(*patch));
  } else {
    on_host_.push_back(std::get<BlockPatch>(std::move(chunk)));
  }
}

void Patch::drop_shards(const std::function<bool(std::size_t)>& is_dropped) {
  Patch all = std::exchange(*this, {});
  for (BlockPatch& patch : all.on_host_) {
    if (!is_dropped(patch.shard)) add(std::move(patch));
  }
  for (const auto& [device, table] : all.on_devices_) {
    for (const cuda::DevicePatch& patch : table.patches()) {
      if (!is_dropped(patch.shard)) add(patch);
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
