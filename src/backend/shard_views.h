#pragma once

#include <vector>

#include "backend/residence.h"
#include "tensor/matching.h"

namespace sparsesync {

// Shards of other sources, which must outlive every read. A view may have another name, another
// float dtype, or only the first rows.
class ShardViews {
 public:
  void add(const Source& source, std::size_t shard, ShardInfo view);
  void clear();
  // The views of shards that are tied become tied, if they are alike.
  void keep_ties();

  [[nodiscard]] const std::vector<ShardInfo>& shards() const { return shards_; }
  [[nodiscard]] std::size_t origin(std::size_t shard) const { return origins_[shard].second; }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const;
  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const;

 private:
  std::vector<ShardInfo> shards_;
  std::vector<std::pair<const Source*, std::size_t>> origins_;
};

// Such views as weights, most of which come from one source.
template <typename Interface>
class Viewing : public Interface, public Resident {
 public:
  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return views.shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    return views.read(shard, box, scratch);
  }
  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override {
    return views.residence(shard);
  }
  [[nodiscard]] std::uint64_t window_cells() const override { return window_cells_of(viewed_); }

 protected:
  explicit Viewing(const Source& viewed) : viewed_(viewed) {}

  ShardViews views;

 private:
  const Source& viewed_;
};

// Some of a source's shards, under a schema's names and dtypes. It leaves out the replicas.
class CastSource final : public Viewing<Source> {
 public:
  CastSource(const Source& source, const Schema& schema, std::span<const Part> parts);
};

}  // namespace sparsesync
