#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/file.h"
#include "tensor/chunks.h"

namespace sparsesync {

// A bit for each cell, which says whether it has ever changed. They lie in a mapped, nameless file.
class ChangeMarks {
 public:
  ChangeMarks(const Schema& schema, const fs::path& folder);

  // Returns how many of the tile's positions had a mark already. Threads may call at once, for
  // different tiles.
  std::uint64_t mark(const Chunk& tile, std::span<const std::uint32_t> positions);

 private:
  struct Place {
    std::uint64_t offset = 0;
    std::uint64_t tile_bytes = 0;
  };

  std::vector<Place> places_;  // For each tensor.
  std::shared_ptr<std::uint8_t> bits_;
};

}  // namespace sparsesync
