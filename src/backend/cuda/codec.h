#pragma once

#include <span>
#include <vector>

#include "backend/cuda/comparison.h"

// The sparse route, for many chunks at once. Both calls wait.
namespace sparsesync::cuda {

inline constexpr std::size_t kWidestCodedCell = 4;

struct ListedChunk {
  const Difference* difference;  // With positions and new cells.
  CellFormat format;
};

// The payloads, in the queue's staging. One that is unusually long is left empty.
std::vector<Bytes> encode_sparse(Queue& queue, std::span<const ListedChunk> chunks);

struct CodedCells {
  View cells;
  View numbers;
  CellFormat format;  // The dtype's own, whatever the profile.
  Bytes payload;

  // Each change has a bit for its sign.
  [[nodiscard]] std::uint32_t most_changes() const {
    return static_cast<std::uint32_t>(std::min<std::uint64_t>(cells.cells, 8 * payload.size()));
  }
};

struct DecodedChanges {
  struct Chunk {
    bool decodes = false;
    Sum gain;
    ChangeList changes;
  };

  std::vector<Chunk> chunks;
  std::shared_ptr<const Memory> memory;
};

// As decode_chunk, it is safe on any payloads.
DecodedChanges decode_sparse(Queue& queue, std::span<const CodedCells> chunks);

}  // namespace sparsesync::cuda
