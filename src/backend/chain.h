#pragma once

#include <memory>
#include <vector>

#include "format/payloads.h"
#include "tensor/layout.h"

namespace sparsesync {

enum class Origin : std::uint8_t { kLive, kBase, kAnchor };

// Where a tensor's replay starts.
struct Start {
  Origin origin = Origin::kLive;
  std::size_t first_delta = 0;
};

// Weights that are only read, as a schema's tensors.
struct Base {
  Base(std::shared_ptr<const Source> weights, std::shared_ptr<const Schema> tensors)
      : source(std::move(weights)), schema(std::move(tensors)), layout(*source, *schema) {}

  std::shared_ptr<const Source> source;
  std::shared_ptr<const Schema> schema;
  Layout layout;
};

// All that leads some tensors to one set of weights.
struct Chain {
  std::shared_ptr<const Schema> schema;
  TensorDigests digests;      // Of the result.
  std::vector<Start> starts;  // For each tensor of the schema.
  std::shared_ptr<const Base> base;
  std::shared_ptr<const Payloads> anchor;
  std::vector<std::shared_ptr<const Payloads>> deltas;  // Oldest first.

  // The result for a chunk, in `scratch` or in place. `live` is the chunk's live cells, if the
  // tensor starts from them. It throws CorruptError if a delta needs more of them than that.
  Bytes replay(const Chunk& chunk, Bytes live, Buffer& scratch) const;
};

// Every tensor through every delta, from `base`, or from the live weights if that is null.
Chain chain_of(std::vector<std::shared_ptr<const Payloads>> deltas,
               std::shared_ptr<const Base> base);

// The cells of its tile that a payload codes.
Box box_of(const Payload& payload, const Schema& schema);

}  // namespace sparsesync
