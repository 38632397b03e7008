#pragma once

#include <vector>

#include "sparsesync/weights.h"
#include "tensor/box.h"
#include "tensor/patch.h"

namespace sparsesync {

// Strided views of host memory.
class Arrays : public Target, public Overwritable {
 public:
  explicit Arrays(std::vector<Shard> shards = {});

  // Adds a shard that shares memory with no other.
  void add(ShardInfo info, void* row_major_data);
  void relocate(std::size_t shard, void* data) { views_[shard].data = data; }

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return shards_; }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override;
  [[nodiscard]] bool allows_concurrent_writes() const override { return true; }

  [[nodiscard]] const TensorView& view(std::size_t shard) const { return views_[shard]; }
  // Relative to the view's first cell.
  [[nodiscard]] StridedBox locate(std::size_t shard, const Box& box) const;

  [[nodiscard]] bool can_overwrite(std::size_t /*shard*/) const override { return true; }
  void overwrite(std::size_t shard, const Box& box, Bytes cells) override;

 private:
  std::vector<ShardInfo> shards_;
  std::vector<TensorView> views_;
  // For each shard, its cells if they are row-major, and otherwise zero.
  std::vector<std::uint64_t> row_major_cells_;
};

}  // namespace sparsesync
