#pragma once

#include <memory>
#include <variant>

#include "backend/cuda/geometry.h"

namespace sparsesync {
namespace cuda {

// A BlockPatch that stays with a device.
struct DevicePatch {
  std::size_t shard = 0;
  Region region;
  std::size_t cell_bytes = 0;
  ChangeList changes;
  std::shared_ptr<const Memory> memory;  // It has the changes, and other chunks' too.
};

// Lays change lists end to end. They count from address zero until they are placed.
class ListLayout {
 public:
  ChangeList add(std::uint32_t count, std::size_t cell_bytes, bool has_positions, bool has_new);
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  static void place(ChangeList& list, Address start);

 private:
  Address take(std::uint64_t bytes);

  // Zero would mean that an array is absent.
  std::uint64_t bytes_ = 16;
};

// `copy` holds the patch's memory from the address `start` on.
BlockPatch to_block_patch(const DevicePatch& patch, const std::uint8_t* copy, Address start);
BlockPatch download_patch(const DevicePatch& patch);

}  // namespace cuda

// One chunk's changes, in the memory of the back end that found them.
using ChunkPatch = std::variant<BlockPatch, cuda::DevicePatch>;

std::uint64_t memory_bytes(const ChunkPatch& patch);
[[nodiscard]] bool has_box(const ChunkPatch& patch, const Box& box);

}  // namespace sparsesync
