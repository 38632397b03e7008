#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sparsesync/weights.h"
#include "tensor/schema.h"

// Finds which tensor of a schema each of a caller's shards belongs to.
namespace sparsesync {

// Which float dtypes may stand in for a tensor that the schema has as BF16 or F16.
enum class Casting : std::uint8_t { kNone, kFromF32, kFromAnyFloat };

[[nodiscard]] bool can_cast(DType from, DType to, Casting casting);

// Throws std::invalid_argument unless it is absent, or floats can be cast to it.
void require_cast_dtype(std::optional<DType> dtype);

// Whether some shards are the whole model, one rank's part of it, or such a part that has some of
// every tensor.
enum class Coverage : std::uint8_t { kWhole, kPart, kSlice };

// A block of a tensor that is to be worked on.
struct Part {
  std::size_t tensor = 0;
  Box box;
  std::size_t shard = 0;
  bool is_replica = false;  // Another shard, here or on another rank, stands for the block.
  std::size_t partner = 0;  // Its shard in a second set of weights, where the work has one.
};

// By tensor, and then by box.
[[nodiscard]] bool is_earlier_block(const Part& a, const Part& b);

// How the two sides of a comparison are called in an error, and what to do about it.
struct MismatchWording {
  std::string_view expected;
  std::string_view given;
  std::string_view remedy;
  std::string_view dtype_remedy;  // It comes first, if a tensor differs in its dtype alone.
};

// How weights differ from a schema.
struct Differences {
  std::vector<std::string> missing;
  std::vector<std::string> unknown;
  std::vector<std::string> unlike;  // Descriptions of other dtypes and shapes.
  bool has_other_dtypes = false;

  [[nodiscard]] bool any() const { return !missing.empty() || !unknown.empty() || !unlike.empty(); }
  void require_none(const MismatchWording& wording) const;
};

// What some weights must be.
struct ExpectedSchema {
  const Schema* schema = nullptr;
  Casting casting = Casting::kNone;
  MismatchWording wording;
  Coverage coverage = Coverage::kWhole;
  // For each shard, if ranks have shared out the blocks. Otherwise a block's first shard stands
  // for it.
  const std::vector<bool>* replicas = nullptr;
};

struct ShardMatch {
  std::vector<Part> parts;  // One for each shard that fits, sorted by tensor and box.
  Differences differences;
};

// A name that the schema lacks is let through if it is tied to one that it has. Throws
// MismatchError only if two names map to one tensor.
ShardMatch match_shards(const std::vector<ShardInfo>& shards, const ExpectedSchema& expected);
// The same, but any difference or overlap is a MismatchError too.
std::vector<Part> require_match(const std::vector<ShardInfo>& shards,
                                const ExpectedSchema& expected);
// The same for each batch of a source in turn, which fails as early as it can.
void for_each_batch(Source& source, const ExpectedSchema& expected,
                    const std::function<void(std::vector<Part>)>& visit);

// Throws MismatchError if the sorted parts overlap, other than as replicas.
void require_no_overlap(const Schema& schema, std::span<const Part> parts);

// From each tensor whose memory is that of an earlier one among the sorted parts, to that one.
using Ties = std::map<std::size_t, std::size_t>;
Ties find_ties(const std::vector<ShardInfo>& shards, std::span<const Part> parts);

}  // namespace sparsesync
