#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sparsesync/weights.h"
#include "tensor/schema.h"

namespace sparsesync {

// Which float dtypes may stand in for a tensor that the schema has as BF16 or F16.
enum class Casting : std::uint8_t { kNone, kFromF32, kFromAnyFloat };

[[nodiscard]] bool can_cast(DType from, DType to, Casting casting);

// Throws std::invalid_argument unless it is absent, or floats can be cast to it.
void require_cast_dtype(std::optional<DType> dtype);

// How the two sides of a comparison are called in an error, and what to do about it.
struct Sides {
  std::string_view expected;
  std::string_view given;
  std::string_view remedy;
};

// How weights differ from a schema.
struct Differences {
  std::vector<std::string> missing;
  std::vector<std::string> unknown;
  std::vector<std::string> unlike;  // Descriptions of other dtypes and shapes.

  [[nodiscard]] bool any() const { return !missing.empty() || !unknown.empty() || !unlike.empty(); }
  void require_none(const Sides& sides) const;
};

// The tensor that each shard belongs to, if any. Adds to `unknown` and `unlike`. A name that the
// schema lacks is let through if it is tied to one that it has.
std::vector<std::optional<std::size_t>> match_shards(const std::vector<ShardInfo>& shards,
                                                     const Schema& schema, Casting casting,
                                                     Differences& differences);

// Whether other ranks may hold what a source lacks.
enum class Share : std::uint8_t { kWhole, kPart };

// A multi-pass source, seen as the tensors of a schema. Both must outlive it.
class Layout {
 public:
  // Throws MismatchError if the shards of a tensor overlap, or leave a gap that they may not.
  // Given `only`, a part of the schema, it ignores every other tensor on either side.
  Layout(const Source& source, const Schema& schema, const Schema* only = nullptr,
         Share share = Share::kWhole);

  [[nodiscard]] const Source& source() const { return source_; }
  [[nodiscard]] const Schema& schema() const { return schema_; }
  [[nodiscard]] const Differences& differences() const { return differences_; }

  [[nodiscard]] bool holds(std::size_t tensor) const { return !shards_[tensor].empty(); }
  // Whether it holds the tensor, and lacks some of its cells.
  [[nodiscard]] bool is_split(std::size_t tensor) const { return is_split_[tensor]; }
  [[nodiscard]] std::vector<std::size_t> held() const;
  // Replicas included.
  [[nodiscard]] const std::vector<std::size_t>& shards(std::size_t tensor) const {
    return shards_[tensor];
  }
  [[nodiscard]] bool is_replica(std::size_t shard) const { return is_replica_[shard]; }
  // The first shard with the tensor's memory, if the tensor has one shard. Tied tensors agree.
  [[nodiscard]] std::optional<std::size_t> memory_id(std::size_t tensor) const;

  [[nodiscard]] std::optional<std::size_t> shard_with(std::size_t tensor, const Box& box) const;
  // A box within one tile, put together from several shards if need be.
  Bytes read(std::size_t tensor, const Box& box, Buffer& scratch) const;

 private:
  void check_tiling(std::size_t tensor, Share share);

  const Source& source_;
  const Schema& schema_;
  Differences differences_;
  std::vector<std::vector<std::size_t>> shards_;
  std::vector<bool> is_replica_;
  std::vector<bool> is_split_;
};

}  // namespace sparsesync
