#pragma once

#include <vector>

#include "backend/change_log.h"
#include "backend/residence.h"

namespace sparsesync {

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
