#pragma once

#include <vector>

#include "backend/change_log.h"
#include "backend/residence.h"

// Views of a trainer's own weights, for a publisher that keeps no copy of them.
namespace sparsesync {

// Some shards of a source, which must outlive every read, under the schema's names and dtypes.
class CastSource final : public Source, public Resident {
 public:
  // Leaves out the replicas. Throws MismatchError unless the source is as expected.
  CastSource(const Source& source, const ExpectedSchema& expected);

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return shards_; }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;
  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override {
    return residence_of(source_, origins_[shard]);
  }
  [[nodiscard]] std::uint64_t window_cells() const override { return window_cells_of(source_); }

 private:
  const Source& source_;
  std::vector<ShardInfo> shards_;
  std::vector<std::size_t> origins_;
};

// Live weights with a log's changes taken back. Both must outlive it.
class RewoundSource final : public Source, public Resident {
 public:
  RewoundSource(const TensorMap& live, const ChangeLog& log);

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return live_.shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;
  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override;
  [[nodiscard]] std::uint64_t window_cells() const override { return window_cells_of(live_); }

 private:
  const Source& live_;
  const ChangeLog& log_;
  std::vector<std::size_t> tensors_;
};

}  // namespace sparsesync
