#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <utility>

#include "backend/cuda/device_patch.h"
#include "base/bus_meter.h"
#include "base/waiting.h"
#include "tensor/chunks.h"
#include "tensor/cuts.h"

namespace sparsesync {

// The changed cells of some live weights and their first old bits: all that it takes to see the
// weights as they were. Calls need its mutex, under which any thread may use the const ones.
class ChangeLog {
 public:
  // The blocks that a publisher codes.
  struct Scope {
    Schema schema;
    Casting casting = Casting::kNone;
    // Changes are noted in the very chunks that the publisher reads. Null without a split.
    std::shared_ptr<const Cuts> cuts;
    std::set<std::tuple<std::size_t, Shape, Shape>> blocks;

    // The shards that are among the blocks, each once.
    [[nodiscard]] std::vector<Part> parts_of(const std::vector<ShardInfo>& shards) const;
  };
  // For each tensor and tile, patches with no new bits. They are taken back from last to first.
  using Pages = std::map<std::pair<std::size_t, std::uint64_t>, std::vector<ChunkPatch>>;

  // Starts afresh. With null, there is nothing to note.
  void follow(const TensorMap* published, Casting casting, std::shared_ptr<const Cuts> cuts);
  [[nodiscard]] const std::shared_ptr<const Scope>& scope() const { return scope_; }

  [[nodiscard]] std::span<const ChunkPatch> entries(std::size_t tensor, std::uint64_t tile) const;
  // Replaces all that it holds of a chunk.
  void keep(const Chunk& chunk, std::optional<ChunkPatch> entry);
  // The chunk as it was, in `scratch` or in place.
  Bytes undo(const Chunk& chunk, Bytes live, Buffer& scratch) const;

  // Counts the weights as they are now as the old ones, until the result is given back.
  Pages take() { return std::exchange(pages_, {}); }
  void give_back(Pages older);

  [[nodiscard]] std::uint64_t bytes() const;

  CallMutex mutex;
  std::atomic<bool> has_publisher = false;
  std::vector<std::string> missed;
  DeviceUse device_use;  // Of the steps that no report has counted yet.

 private:
  std::shared_ptr<const Scope> scope_;
  Pages pages_;
};

}  // namespace sparsesync
