#pragma once

#include <memory>

#include "delta/chain_source.h"
#include "delta/update_builder.h"

namespace sparsesync {

// A temporary copy of a version in nameless files, which can move on from version to version.
class ScratchWeights {
 public:
  // Throws CorruptError unless the chain leads to its digests.
  ScratchWeights(Chain chain, const fs::path& folder, CallContext& context)
      : snapshot_(std::make_shared<Snapshot>(SnapshotOptions{folder})),
        weights_(snapshot_, copy_result(std::move(chain), context)) {}

  [[nodiscard]] const DigestedWeights& weights() const { return weights_; }

  // The first verifies a chain that starts from these weights, and the second then writes it.
  PendingWrite prepare(const Chain& chain, CallContext& context) {
    constexpr std::uint64_t kMostPatchBytes = 32 * limits::kMiB;
    return build_update(snapshot_->arrays(), chain, kMostPatchBytes, context);
  }
  void advance(PendingWrite write, const Chain& chain, const CallContext& context) {
    write.write(Direction::kForward, context.threads());
    weights_.set_digests(chain.digests);
  }

 private:
  ModelDigests copy_result(Chain chain, CallContext& context) {
    ChainSource source(std::move(chain));
    ModelDigests model = digest_weights(source, context, {}, snapshot_.get());
    source.require_digests(model.digests);
    return model;
  }

  std::shared_ptr<Snapshot> snapshot_;
  DigestedWeights weights_;
};

}  // namespace sparsesync
