#pragma once

#include <memory>
#include <vector>

#include "format/payloads.h"
#include "tensor/tensor_map.h"

namespace sparsesync {

enum class Origin : std::uint8_t { kLive, kLocalCopy, kAnchor };

// Where a tensor's replay starts.
struct Start {
  Origin origin = Origin::kLive;
  std::size_t first_delta = 0;
};

// Weights on this host that a replay may start from: the stream's base, or a mirror.
struct LocalCopy {
  LocalCopy(std::shared_ptr<const Source> weights, std::shared_ptr<const Schema> tensors)
      : source(std::move(weights)), schema(std::move(tensors)), map(*source, *schema) {}

  std::shared_ptr<const Source> source;
  std::shared_ptr<const Schema> schema;
  TensorMap map;
};

// All that leads some tensors to one set of weights.
struct Chain {
  std::shared_ptr<const Schema> schema;
  TensorDigests digests;      // Of the result.
  std::vector<Start> starts;  // For each tensor of the schema.
  std::shared_ptr<const LocalCopy> local_copy;
  std::shared_ptr<const Payloads> anchor;
  std::vector<std::shared_ptr<const Payloads>> deltas;  // Oldest first.
  // Guesses from which to judge the size of a patch in advance.
  double changed_share = 0;   // In the last delta, for as long as its payloads cannot tell.
  bool is_copy_near = false;  // The live weights are likely to differ little from the local copy.

  // The result for a chunk, in `scratch` or in place. `live` is the chunk's live cells, if the
  // tensor starts from them. It throws CorruptError if a delta needs more of them than that.
  Bytes replay(const Chunk& chunk, Bytes live, Buffer& scratch) const;
};

// Every tensor through every delta, from `local_copy`, or from the live weights if that is null.
Chain chain_of(std::vector<std::shared_ptr<const Payloads>> deltas,
               std::shared_ptr<const LocalCopy> local_copy);

// The cells of its tile that a payload codes.
Box box_of(const Payload& payload, const Schema& schema);

}  // namespace sparsesync
