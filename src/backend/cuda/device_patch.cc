#include "backend/cuda/device_patch.h"

#include <cstring>

#include "backend/cuda/queue.h"
#include "tensor/patch.h"

namespace sparsesync {
namespace cuda {
namespace {

Address start_of(const ChangeList& list) {
  return list.positions != 0 ? list.positions : list.old_cells;
}

std::uint64_t list_bytes(const DevicePatch& patch) {
  const ChangeList& list = patch.changes;
  return std::max(list.old_cells, list.new_cells) + list.count * patch.cell_bytes - start_of(list);
}

}  // namespace

Address ListLayout::take(std::uint64_t bytes) {
  return std::exchange(bytes_, bytes_ + aligned(bytes));
}

ChangeList ListLayout::add(std::uint32_t count, std::size_t cell_bytes, bool has_positions,
                           bool has_new) {
  return {has_positions ? take(count * sizeof(std::uint32_t)) : 0, take(count * cell_bytes),
          has_new ? take(count * cell_bytes) : 0, count};
}

void ListLayout::place(ChangeList& list, Address start) {
  for (Address* array : {&list.positions, &list.old_cells, &list.new_cells}) {
    if (*array != 0) *array += start;
  }
}

BlockPatch to_block_patch(const DevicePatch& patch, const std::uint8_t* copy, Address start) {
  const ChangeList& list = patch.changes;
  const auto cells_at = [&](Address address) {
    if (address == 0) return Buffer();
    const std::uint8_t* first = copy + (address - start);
    return Buffer(first, first + list.count * patch.cell_bytes);
  };
  BlockPatch block{
      patch.shard, patch.region.box(), {}, cells_at(list.old_cells), cells_at(list.new_cells)};
  if (list.positions == 0) return block;
  block.positions.resize(list.count);
  std::memcpy(block.positions.data(), copy + (list.positions - start),
              list.count * sizeof(std::uint32_t));
  return block;
}

BlockPatch download_patch(const DevicePatch& patch) {
  Queue queue(patch.memory->device);
  const Bytes copy = queue.download<std::uint8_t>(start_of(patch.changes), list_bytes(patch));
  queue.wait();
  return to_block_patch(patch, copy.data(), start_of(patch.changes));
}

}  // namespace cuda

std::uint64_t memory_bytes(const ChunkPatch& patch) {
  const auto* on_device = std::get_if<cuda::DevicePatch>(&patch);
  return on_device != nullptr ? sizeof(*on_device) + cuda::list_bytes(*on_device)
                              : memory_bytes(std::get<BlockPatch>(patch));
}

bool has_box(const ChunkPatch& patch, const Box& box) {
  const auto* on_device = std::get_if<cuda::DevicePatch>(&patch);
  return on_device != nullptr ? on_device->region == cuda::Region(box)
                              : std::get<BlockPatch>(patch).box == box;
}

}  // namespace sparsesync
