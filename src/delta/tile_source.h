#pragma once

#include <optional>
#include <vector>

#include "backend/chain.h"
#include "backend/host/decoded_tiles.h"

namespace sparsesync {

// The passes over the live weights that it may take to build an update, in order.
enum class BuildPass : std::uint8_t {
  kMeasure,      // Finds each tensor's digest, and needs no source.
  kReplay,       // Takes every tensor to the wanted version.
  kRepair,       // Does that again for those that failed, now that their digests are sure.
  kFromScratch,  // Tries those that still failed without their live values.
};

struct TileRequest {
  BuildPass pass = BuildPass::kReplay;
  const TensorMap& live;
  std::vector<std::size_t> tensors;
  const TensorDigests* live_digests = nullptr;    // Null if they are unknown, or not to be used.
  bool has_partial_digests = false;               // As in LiveOptions.
  std::optional<std::uint64_t> expected_version;  // That the live weights held.
};

// Where the tiles of one version come from: a stream, a mirror or a delta file. Nothing that it
// gives is trusted before the digests of the result are checked.
class TileSource {
 public:
  virtual ~TileSource() = default;

  // Starts a pass, and returns what leads the tensors to the version.
  virtual Chain begin_pass(const TileRequest& request, CallContext& context) = 0;
  // Lets go of what the pass needed, also if begin_pass() threw.
  virtual void end_pass() noexcept {}

  // Waits for more of the chain's payloads. Returns the first tile for which some may still come.
  virtual TilePlace await_more() { return kAfterLastTile; }
  // Null unless the host has worked out some tiles of this pass already.
  virtual DecodedTiles* decoded() { return nullptr; }
};

// A chain that is complete already, such as a delta file's.
class ChainTiles final : public TileSource {
 public:
  explicit ChainTiles(Chain chain) : chain_(std::move(chain)) {}

  Chain begin_pass(const TileRequest& /*request*/, CallContext& /*context*/) override {
    return chain_;
  }

 private:
  Chain chain_;
};

}  // namespace sparsesync
