#include "format/frame.h"

#include "base/fail.h"
#include "base/hash.h"
#include "base/wire.h"

namespace sparsesync {
namespace {

constexpr std::string_view kMagic = "SPSY";
constexpr std::size_t kVersionAt = 4;
constexpr std::size_t kKindAt = 5;
constexpr std::size_t kLengthAt = 6;

}  // namespace

std::uint64_t put_frame(Buffer& out, FrameKind kind, Bytes body) {
  if (body.size() > UINT32_MAX) fail<UnsupportedError>("a frame cannot hold more than 4 GiB");
  const std::size_t start = out.size();
  out.reserve(start + body.size() + kFrameOverheadBytes);
  put_bytes(out, bytes_of(kMagic));
  out.push_back(kFormatVersion);
  out.push_back(static_cast<std::uint8_t>(kind));
  put_fixed(out, static_cast<std::uint32_t>(body.size()));
  put_bytes(out, body);
  const std::uint64_t checksum = hash64(Bytes(out).subspan(start));
  put_fixed(out, checksum);
  return checksum;
}

Buffer make_frame(FrameKind kind, Bytes body) {
  Buffer out;
  put_frame(out, kind, body);
  return out;
}

std::uint64_t checksum_of(Bytes frame) {
  return load<std::uint64_t>(frame.last(8).data());
}

bool starts_with_frame(Bytes bytes, FrameKind kind) {
  return bytes.size() >= kFrameHeaderBytes && text_of(bytes).starts_with(kMagic) &&
         bytes[kKindAt] == static_cast<std::uint8_t>(kind);
}

std::uint64_t frame_bytes(Bytes header) {
  return load<std::uint32_t>(header.data() + kLengthAt) + kFrameOverheadBytes;
}

std::size_t count_sound_frames(Bytes bytes) {
  std::size_t count = 0;
  for (; !bytes.empty(); ++count) {
    if (bytes.size() < kFrameOverheadBytes || bytes.size() < frame_bytes(bytes)) return 0;
    const Bytes frame = bytes.first(frame_bytes(bytes));
    if (checksum_of(frame) != hash64(frame.first(frame.size() - 8))) return 0;
    bytes = bytes.subspan(frame.size());
  }
  return count;
}

Frame take_frame(Bytes& bytes, FrameKind kind, std::string_view what) {
  WireReader reader(bytes, what);
  const Bytes header = reader.bytes(kFrameHeaderBytes);
  if (!text_of(header).starts_with(kMagic)) reader.reject("it lacks the sparsesync signature");
  const Bytes body = reader.bytes(frame_bytes(header) - kFrameOverheadBytes);
  const auto checksum = reader.fixed<std::uint64_t>();
  // The checksum comes first, so that a flipped version byte reads as damage.
  if (checksum != hash64(bytes.first(header.size() + body.size()))) {
    reader.reject("its checksum is wrong");
  }
  if (header[kVersionAt] != kFormatVersion) {
    fail<UnsupportedError>(
        "{} has format version {}, and this release reads {}. Upgrade sparsesync.", what,
        header[kVersionAt], kFormatVersion);
  }
  if (!starts_with_frame(header, kind)) reader.reject("it holds another kind of object");
  bytes = reader.rest();
  return {body, checksum};
}

Frame only_frame(Bytes bytes, FrameKind kind, std::string_view what) {
  const Frame frame = take_frame(bytes, kind, what);
  WireReader(bytes, what).expect_end();
  return frame;
}

}  // namespace sparsesync
