#pragma once

#include <optional>
#include <vector>

#include "backend/chain.h"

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
  const TensorDigests* live_digests = nullptr;  // Null if they are unknown, or not to be used.
};

// What a chunk of the live weights lacks of a chain's result.
struct TilePatch {
  Sum live_sum;
  Sum new_sum;
  bool decodes = true;
  std::vector<BlockPatch> patches;  // For each shard that differs from the result.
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

  // Returns once the chain has all that it will have for this tile and those before it.
  virtual void await(std::size_t /*tensor*/, std::uint64_t /*tile*/) {}
  // A tile's result, if the host has worked it out already. Threads may call at once.
  virtual std::optional<TilePatch> take_decoded(const Chain& /*chain*/, const Chunk& /*tile*/) {
    return std::nullopt;
  }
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
