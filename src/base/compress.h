#pragma once

#include <span>
#include <string_view>

#include "sparsesync/bytes.h"

namespace sparsesync {

enum class Content {
  kText,   // Repeats itself: search hard.
  kNoise,  // Skewed but unordered: short matches cost more than they save.
};

// One zstd frame, in `scratch`.
Bytes compress(Bytes input, Content content, Buffer& scratch);
// Throws CorruptError unless the frame fills `out` exactly.
void decompress(Bytes frame, std::span<std::uint8_t> out, std::string_view what);
// The size that the frame declares.
std::uint64_t decompressed_bytes(Bytes frame, std::string_view what);

}  // namespace sparsesync
