#include "stream/stream_tiles.h"

namespace sparsesync {

Chain StreamTiles::begin_pass(const TileRequest& request, CallContext& context) {
  const bool is_first = request.pass == BuildPass::kReplay;
  // A rank's own shards may be all that stood in the way, and the base has whole tensors. Otherwise
  // a sound object has lied, and only an anchor can come after it.
  const bool may_use_base =
      request.pass != BuildPass::kFromScratch || request.live.coverage() == Coverage::kPart;
  FetchResult fetched = client_.fetch({.target = target_,
                                       .tensors = request.tensors,
                                       .live = request.live_digests,
                                       .may_use_base = may_use_base,
                                       .whole_buckets = is_retry_,
                                       .is_pipelined = is_first && !is_retry_},
                                      context);
  if (is_first && fetched.live_version) {
    found_ = {client_.reader().manifest(*fetched.live_version, context.deadline),
              fetched.chain.schema, *request.live_digests};
  } else if (found_ &&
             (request.live_digests == nullptr || *request.live_digests != found_->digests)) {
    found_.reset();
  }
  download_ = std::move(fetched.under_way);
  decoded_ = early_ != nullptr && is_first
                 ? early_->results_for(request.live, context.deadline.runtime().now())
                 : nullptr;
  if (download_) {
    fetched.chain.changed_share = static_cast<double>(target_->changed) /
                                  static_cast<double>(request.live.schema().total_cells() + 1);
  }
  return std::move(fetched.chain);
}

}  // namespace sparsesync
