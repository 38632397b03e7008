#pragma once

#include <cstdint>
#include <string_view>

#include "sparsesync/bytes.h"

// Everything that sparsesync stores is a sequence of frames: typed, versioned and checksummed.
namespace sparsesync {

inline constexpr std::uint8_t kFormatVersion = 1;
inline constexpr std::size_t kFrameHeaderBytes = 10;
inline constexpr std::size_t kFrameOverheadBytes = kFrameHeaderBytes + 8;

enum class FrameKind : std::uint8_t {
  kSchema = 'S',
  kDirectory = 'D',
  kRuns = 'R',
  kTable = 'T',
  kManifest = 'M',
  kAnchor = 'A',
  kIndex = 'I',
  kEpoch = 'E',
  kFileList = 'L',
  kFile = 'F',
  kJournal = 'J',
  kCuts = 'C',
  kBlockSums = 'B',
  kSpanList = 'P',
};

struct Frame {
  Bytes body;
  std::uint64_t checksum = 0;
};

// Appends a frame, and returns its checksum.
std::uint64_t put_frame(Buffer& out, FrameKind kind, Bytes body);
Buffer make_frame(FrameKind kind, Bytes body);
// The checksum that a whole, valid frame ends with.
std::uint64_t checksum_of(Bytes frame);

[[nodiscard]] bool starts_with_frame(Bytes bytes, FrameKind kind);
// The length of the whole frame that starts with this header.
std::uint64_t frame_bytes(Bytes header);

// How many frames the bytes are, of any kind and format version. Zero if any of it is damaged.
std::size_t count_sound_frames(Bytes bytes);

// Verifies the first frame and removes it from `bytes`. `what` names the object in errors.
Frame take_frame(Bytes& bytes, FrameKind kind, std::string_view what);
// The same, where the frame must be all there is.
Frame only_frame(Bytes bytes, FrameKind kind, std::string_view what);

}  // namespace sparsesync
