#pragma once

#include "delta/tile_source.h"
#include "mirror/mirror_sync.h"

namespace sparsesync {

// The tiles of a version, from a mirror that is brought to it. That serves ranks whose blocks do
// not fit the cuts, since they cannot decode a chunk of which they hold only a part.
class MirrorTiles final : public TileSource {
 public:
  // `wanted` is the version. `is_near` tells that the live weights hold one close to it.
  MirrorTiles(MirrorSync& mirror, Position wanted, MirrorSync::Trust trust, bool is_near)
      : mirror_(mirror), wanted_(std::move(wanted)), trust_(trust), is_near_(is_near) {}

  Chain begin_pass(const TileRequest& request, CallContext& context) override;
  void end_pass() noexcept override { lock_.reset(); }

  // Brings the mirror to the version now, and holds it until the next pass ends.
  void hold(const Deadline& deadline);
  [[nodiscard]] bool has_pulled() const { return has_pulled_; }
  [[nodiscard]] std::uint64_t downloaded_bytes() const { return downloaded_bytes_; }

 private:
  MirrorSync& mirror_;
  Position wanted_;
  MirrorSync::Trust trust_;
  bool is_near_;
  MirrorLock lock_;
  bool has_pulled_ = false;
  std::uint64_t downloaded_bytes_ = 0;
};

}  // namespace sparsesync
