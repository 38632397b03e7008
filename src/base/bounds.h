#pragma once

#include <cstdint>

// docs/guarantees.md lists these for users.
namespace sparsesync::limits {

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = 1024 * kKiB;

inline constexpr std::uint64_t kHeaderBytes = 100'000'000;  // As in safetensors.
inline constexpr std::uint64_t kTensors = std::uint64_t{1} << 21;
inline constexpr std::uint64_t kRank = 32;
inline constexpr std::uint64_t kNameBytes = 1024;
inline constexpr std::uint64_t kTensorElements = std::uint64_t{1} << 40;
inline constexpr std::uint64_t kSmallestBucketBytes = kKiB;
inline constexpr std::uint64_t kBucketBytes = 1024 * kMiB;
inline constexpr std::uint64_t kSchemaBytes = 128 * kMiB;  // Decompressed.
inline constexpr std::uint64_t kTableBytes = 256 * kMiB;
inline constexpr std::uint64_t kMetadataBytes = 64 * kKiB;
inline constexpr std::uint64_t kRecordBytes = 16 * kMiB;     // A manifest, an index or a file list.
inline constexpr std::uint64_t kSideFileBytes = 128 * kMiB;  // All of them together.
inline constexpr std::uint64_t kSideFiles = 1024;
inline constexpr std::uint64_t kJsonDepth = 64;
inline constexpr int kThreads = 1024;
inline constexpr int kSplitWays = 1024;
inline constexpr std::uint64_t kCutBlocks = 65536;  // Of one tensor.

}  // namespace sparsesync::limits
