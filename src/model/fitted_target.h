#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "backend/shard_views.h"

namespace sparsesync {

// A worker's weights as the tensors of a schema, where they differ from it in spelling, in rows of
// padding, or between FP32 and a 16-bit float. A cell is converted only where that is exact, so the
// digests still prove what the worker holds. The weights must outlive it.
class FittedTarget final : public Viewing<Target> {
 public:
  FittedTarget(Target& weights, const Schema& schema);

  // The weights' own name for one of shards().
  [[nodiscard]] const std::string& own_name(std::size_t shard) const { return seen_[shard].name; }
  [[nodiscard]] bool is_narrower(std::size_t shard) const;
  // Throws MismatchError unless such a shard can hold these FP32 cells.
  void require_room_for(std::size_t shard, Bytes cells) const;
  // Whether a cell has been read that the schema's dtype cannot hold, and so no undo could restore.
  [[nodiscard]] bool has_inexact_cells() const { return has_inexact_cells_; }

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override;
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;
  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override;
  void begin(bool undoable) override;
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override;
  [[nodiscard]] bool allows_concurrent_writes() const override {
    return weights_.allows_concurrent_writes();
  }
  void finish() override { weights_.finish(); }
  void abort() noexcept override { weights_.abort(); }

 private:
  [[nodiscard]] bool is_converted(std::size_t shard) const {
    return seen_[shard].dtype != views.shards()[shard].dtype;
  }
  [[nodiscard]] BlockPatch converted(const BlockPatch& patch, Direction direction) const;

  Target& weights_;
  std::vector<ShardInfo> seen_;  // The weights' shards, one for each view.
  bool has_moved_on_ = false;    // They are others by now.
  mutable std::atomic<bool> has_inexact_cells_ = false;
};

}  // namespace sparsesync
