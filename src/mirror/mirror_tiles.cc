#include "mirror/mirror_tiles.h"

namespace sparsesync {

Chain MirrorTiles::begin_pass(const TileRequest& request, CallContext& context) {
  Chain chain{.schema = wanted_.schema,
              .digests = wanted_.digests,
              .starts = std::vector<Start>(wanted_.schema->size()),
              .is_result_near = is_near_};
  // A partial digest that equals a whole one shows nothing: the rest of the tensor may be zeros.
  const TensorDigests* live = request.has_partial_digests ? nullptr : request.live_digests;
  bool is_behind = false;
  for (const std::size_t tensor : request.tensors) {
    if (live != nullptr && (*live)[tensor] == chain.digests[tensor]) continue;
    chain.starts[tensor].origin = Origin::kResult;
    is_behind = true;
  }
  if (!is_behind) return chain;
  hold(context.deadline);
  chain.result = mirror_.open(chain.schema);
  if (chain.result->map.differences().any()) fail_wrong_result(*chain.schema, request.tensors);
  return chain;
}

void MirrorTiles::hold(const Deadline& deadline) {
  if (lock_) return;
  HeldMirror held = mirror_.pull_exactly(wanted_.manifest, deadline, trust_);
  lock_ = std::move(held.lock);
  has_pulled_ = true;
  downloaded_bytes_ += held.info.bytes;
}

}  // namespace sparsesync
