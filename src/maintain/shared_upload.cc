#include "maintain/shared_upload.h"

#include "delta/twins.h"

namespace sparsesync {

EncodeResult encode_into(Upload& upload, const DigestedWeights& weights, const DigestedWeights* old,
                         const UploadOptions& options, GroupCall& call) {
  EncodeOptions how{.expected = {&weights.schema()},
                    .twins = call.ranks.is_alone()
                                 ? find_equal_twins(weights.map(), weights.digests(), call)
                                 : options.assignment->twins(weights.schema(), weights.digests()),
                    .profile = options.profile,
                    .bucket_bytes = options.bucket_bytes,
                    .cuts = options.cuts};
  if (old != nullptr) {
    how.old = &old->map();
    how.old_digests = &old->digests();
    std::erase_if(how.twins, [&](const Twin& twin) {
      return old->digests()[twin.tensor] != old->digests()[twin.original];
    });
  }
  EncodeResult encoded =
      encode_together(weights.source(), std::move(how), upload.sink(call.deadline), call);
  require_digests(weights.schema(), weights.digests(), encoded.table.digests);
  if (old != nullptr) require_digests(weights.schema(), old->digests(), encoded.old_digests);
  return encoded;
}

void await_every_rank(Upload& upload, GroupCall& call) {
  if (call.ranks.is_alone()) return;
  upload.flush(call.deadline);
  call.ranks.barrier();
  // A rank can time out at a barrier that the leader passes, and must then not tidy up.
  upload.set_kept(!call.ranks.leads());
  call.ranks.barrier();
}

}  // namespace sparsesync
