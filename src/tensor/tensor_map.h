#pragma once

#include <optional>
#include <vector>

#include "tensor/matching.h"

namespace sparsesync {

// A multi-pass source, seen as the tensors of a schema. Both must outlive it.
class TensorMap {
 public:
  // Throws MismatchError if the shards of a tensor overlap, or leave a gap that they may not.
  // Given `only`, a part of the schema, it ignores every other tensor on either side.
  TensorMap(const Source& source, const Schema& schema, Coverage coverage = Coverage::kWhole,
            const Schema* only = nullptr);

  [[nodiscard]] const Source& source() const { return source_; }
  [[nodiscard]] const Schema& schema() const { return schema_; }
  [[nodiscard]] Coverage coverage() const { return coverage_; }
  [[nodiscard]] const Differences& differences() const { return differences_; }

  [[nodiscard]] bool holds(std::size_t tensor) const { return !shards_[tensor].empty(); }
  // Whether it holds the tensor, and lacks some of its cells.
  [[nodiscard]] bool is_split(std::size_t tensor) const { return is_split_[tensor]; }
  [[nodiscard]] std::vector<std::size_t> held() const;
  [[nodiscard]] std::vector<std::size_t> split_tensors() const;
  // Replicas included.
  [[nodiscard]] const std::vector<std::size_t>& shards(std::size_t tensor) const {
    return shards_[tensor];
  }
  [[nodiscard]] bool is_replica(std::size_t shard) const { return is_replica_[shard]; }
  [[nodiscard]] const Ties& ties() const { return ties_; }
  // The tensor whose memory this one shares, which is mostly itself.
  [[nodiscard]] std::size_t first_name(std::size_t tensor) const {
    return ties_.contains(tensor) ? ties_.at(tensor) : tensor;
  }
  // What it holds of the tensors: each as a whole, or else block by block.
  [[nodiscard]] std::vector<Part> parts(std::span<const std::size_t> tensors) const;

  [[nodiscard]] std::optional<std::size_t> shard_with(std::size_t tensor, const Box& box) const;
  // A box within one tile, put together from several shards if need be.
  Bytes read(std::size_t tensor, const Box& box, Buffer& scratch) const;

 private:
  const Source& source_;
  const Schema& schema_;
  Coverage coverage_;
  Differences differences_;
  std::vector<std::vector<std::size_t>> shards_;
  std::vector<bool> is_replica_;
  std::vector<bool> is_split_;
  Ties ties_;
};

}  // namespace sparsesync
