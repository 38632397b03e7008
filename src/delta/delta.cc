#include "sparsesync/delta.h"

#include "delta/delta_file.h"
#include "delta/update_builder.h"

namespace sparsesync {

Buffer diff(Source& old_weights, Source& new_weights, const DiffOptions& options) {
  Buffer delta;
  write_delta(old_weights, new_weights, options, [&](Bytes bytes) {
    // Room to spare, so that the table at the end does not move all the buckets.
    const std::size_t needed = delta.size() + bytes.size();
    if (needed > delta.capacity()) delta.reserve(needed + needed / 2);
    put_bytes(delta, bytes);
  });
  return delta;
}

void apply(Target& weights, Bytes delta, const ApplyOptions& options) {
  CallContext context(options.threads, Deadline(options.call));
  const std::shared_ptr<const Payloads> payloads = read_delta({delta}, "the delta");
  const LiveOptions wording{
      {"the delta", "the weights", "Apply it to the model that it was made from."}};
  const Schema& schema = *payloads->schema();
  refresh_for(weights, schema);
  ChainTiles tiles(chain_of({payloads}, nullptr));
  UpdateBuilder builder(std::make_shared<LiveWeights>(weights, payloads->schema(), wording), tiles,
                        {});
  run_passes(builder, context);
  require_base(payloads->table(), model_digest(schema, builder.live_digests()), "the weights",
               "the delta");
  builder.finish().write(Direction::kForward, options.threads);
}

}  // namespace sparsesync
