#pragma once

#include <atomic>
#include <cstdint>

#include "base/wire.h"
#include "sparsesync/weights.h"
#include "tensor/box.h"

namespace sparsesync {

// Target::write for one patch whose box lies at `where` in `memory`.
std::uint64_t write_patch(const BlockPatch& patch, Direction direction, std::size_t cell_bytes,
                          const StridedBox& where, std::uint8_t* memory);

// The same where the box is row-major, and starts at `first`.
std::uint64_t write_patch(const BlockPatch& patch, Direction direction, std::size_t cell_bytes,
                          std::uint8_t* first);

std::uint64_t memory_bytes(const BlockPatch& patch);

// A Target that is also one of these can take whole boxes at the speed of a copy.
class Overwritable {
 public:
  virtual ~Overwritable() = default;
  [[nodiscard]] virtual bool can_overwrite(std::size_t shard) const = 0;
  // Writes a box, whatever it held. Several threads may write disjoint boxes at once.
  virtual void overwrite(std::size_t shard, const Box& box, Bytes cells) = 0;
};

// Writes patches forward as they come. They wait for a copier's buffer of others, unless the target
// allows concurrent writes, and then any thread may call.
class PatchWriter {
 public:
  explicit PatchWriter(Target& target) : target_(target) {}

  void add(std::vector<BlockPatch> patches);
  // Returns what Target::write does.
  std::uint64_t finish();

 private:
  Target& target_;
  std::vector<BlockPatch> waiting_;
  std::uint64_t waiting_bytes_ = 0;
  std::atomic<std::uint64_t> foreign_ = 0;
};

// For undo logs and journals.
void put_patch(Buffer& out, const BlockPatch& patch);
// Throws CorruptError unless the patch fits one tile of one of the shards.
BlockPatch take_patch(WireReader& reader, const std::vector<ShardInfo>& shards);

}  // namespace sparsesync
