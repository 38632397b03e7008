#include "stream/stream_tiles.h"

namespace sparsesync {

Chain StreamTiles::begin_pass(const TileRequest& request, CallContext& context) {
  const bool is_first = request.pass == BuildPass::kReplay;
  // A rank's own shards may be all that stood in the way, and the base has whole tensors. Otherwise
  // a sound object has lied, and only an anchor can come after it.
  const bool may_use_base =
      request.pass != BuildPass::kFromScratch || request.live.coverage() != Coverage::kWhole;
  std::vector<std::size_t> copied;
  std::vector<std::size_t> others;
  for (const std::size_t tensor : request.tensors) {
    (options_.copy && options_.copy->map.holds(tensor) ? copied : others).push_back(tensor);
  }
  FetchResult fetched = client_.fetch({.target = target_,
                                       .tensors = std::move(others),
                                       .live = request.live_digests,
                                       .share = &request.live,
                                       .has_partial_digests = request.has_partial_digests,
                                       .may_use_base = may_use_base,
                                       .whole_buckets = options_.is_retry,
                                       .is_pipelined = is_first && !options_.is_retry,
                                       .likely_start = request.expected_version},
                                      context);
  fetched.chain.result = options_.copy;
  fetched.chain.is_result_near = true;
  for (const std::size_t tensor : copied) fetched.chain.starts[tensor] = {Origin::kResult};
  if (copied.empty()) note_found(request, fetched, context.deadline);

  download_ = std::move(fetched.under_way);
  decoded_ = options_.early != nullptr && is_first
                 ? options_.early->results_for(request.live, context.deadline.runtime().now())
                 : nullptr;
  if (download_) {
    fetched.chain.changed_share = static_cast<double>(target_->changed) /
                                  static_cast<double>(request.live.schema().total_cells() + 1);
  }
  return std::move(fetched.chain);
}

void StreamTiles::note_found(const TileRequest& request, const FetchResult& fetched,
                             const Deadline& deadline) {
  if (request.pass != BuildPass::kReplay || !fetched.live_version) {
    if (found_ &&
        (request.live_digests == nullptr || *request.live_digests != found_->measured_digests()))
      found_.reset();
    return;
  }
  const ManifestPtr version = client_.reader().manifest(*fetched.live_version, deadline);
  found_ = {version, fetched.chain.schema, *request.live_digests};
  if (!request.has_partial_digests) return;
  found_->partial_digests = std::exchange(
      found_->digests, client_.reader().table(*version, version->data, deadline)->digests);
}

}  // namespace sparsesync
