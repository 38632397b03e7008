#pragma once

#include <memory>
#include <vector>

#include "format/payloads.h"
#include "tensor/tensor_map.h"

namespace sparsesync {

enum class Origin : std::uint8_t { kLive, kBase, kAnchor, kResult };

// Where a tensor's replay starts.
struct Start {
  Origin origin = Origin::kLive;
  std::size_t first_delta = 0;
};

// Weights on this host that a replay may start from: the stream's base, a mirror, or a rank's
// private copy.
struct LocalCopy {
  LocalCopy(std::shared_ptr<const Source> weights, std::shared_ptr<const Schema> tensors,
            Coverage coverage = Coverage::kWhole)
      : source(std::move(weights)), schema(std::move(tensors)), map(*source, *schema, coverage) {}

  std::shared_ptr<const Source> source;
  std::shared_ptr<const Schema> schema;
  TensorMap map;
};

// All that leads some tensors to one set of weights.
struct Chain {
  std::shared_ptr<const Schema> schema;
  TensorDigests digests;      // Of the result.
  std::vector<Start> starts;  // For each tensor of the schema.
  std::shared_ptr<const LocalCopy> base;
  std::shared_ptr<const Payloads> anchor;
  std::vector<std::shared_ptr<const Payloads>> deltas;  // Oldest first.
  std::shared_ptr<const LocalCopy> result;  // A verified copy of it, which needs no deltas.
  // As `digests`, of just what a rank holds. Only for a rank that verifies its parts by itself.
  TensorDigests partial_digests;
  // Guesses from which to judge the size of a patch in advance.
  double changed_share = 0;     // In the last delta, for as long as its payloads cannot tell.
  bool is_result_near = false;  // The live weights are likely to differ little from `result`.

  // The result for a chunk, in `scratch` or in place. `live` is the chunk's live cells, if the
  // tensor starts from them. It throws CorruptError if a delta needs more of them than that.
  Bytes replay(const Chunk& chunk, Bytes live, Buffer& scratch) const;
};

// Every tensor through every delta, from `base`, or from the live weights if that is null.
Chain chain_of(std::vector<std::shared_ptr<const Payloads>> deltas,
               std::shared_ptr<const LocalCopy> base);

// The cells of its tile that a payload codes.
Box box_of(const Payload& payload, const Schema& schema);

}  // namespace sparsesync
