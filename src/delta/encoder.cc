#include "delta/encoder.h"

#include <set>
#include <tuple>

#include "base/fail.h"
#include "delta/twins.h"

namespace sparsesync {
namespace {

// Tied tensors may be cast to different dtypes, be cut differently, or have come in an earlier
// batch.
std::vector<Twin> usable_twins(std::vector<Twin> twins, const Schema& schema, const Cuts* cuts,
                               const std::vector<bool>& is_started) {
  std::erase_if(twins, [&](const Twin& twin) {
    return !are_alike(schema[twin.tensor], schema[twin.original]) || is_started[twin.tensor] ||
           is_started[twin.original] ||
           (cuts != nullptr && cuts->grid(twin.tensor) != cuts->grid(twin.original));
  });
  return twins;
}

void add_parts(std::span<const Part> parts, std::span<const EncodedPart> encoded,
               EncodedShare& share) {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    share.changed += encoded[i].changed;
    share.new_sums.push_back({parts[i].tensor, parts[i].box, encoded[i].new_sum});
    if (parts[i].is_replica) continue;
    share.old_sums.push_back({parts[i].tensor, parts[i].box, encoded[i].old_sum});
  }
}

}  // namespace

EncodedShare encode(Source& weights, const EncodeOptions& options, const BucketSink& sink,
                    CallContext& context) {
  const Schema& schema = *options.expected.schema;
  BucketBuilder buckets(schema, options.writer, options.bucket_bytes, sink, options.cuts.get());
  std::vector<bool> is_twin(schema.size());
  std::vector<bool> is_started(schema.size());
  std::set<std::tuple<std::size_t, Shape, Shape>> seen;
  EncodedShare share;
  const auto add_twins = [&](std::vector<Twin> twins) {
    for (const Twin& twin :
         usable_twins(std::move(twins), schema, options.cuts.get(), is_started)) {
      is_twin[twin.tensor] = true;
      share.twins.push_back(twin);
    }
  };
  const EncodeJob job{weights,         schema,  options.old,     options.undo_log,
                      options.profile, is_twin, options.is_lost, buckets};

  add_twins(options.twins);
  for_each_batch(weights, options.expected, [&](std::vector<Part> parts) {
    if (options.twins.empty() && options.expected.coverage == Coverage::kWhole) {
      add_twins(
          find_tied_twins(find_ties(weights.shards(), parts), options.old, options.old_digests));
    }
    for (Part& part : parts) {
      is_started[part.tensor] = true;
      if (!weights.is_one_pass()) continue;
      part.is_replica = !seen.emplace(part.tensor, part.box.offset, part.box.extent).second;
    }
    parts = cut_parts(std::move(parts), options.cuts.get());
    add_parts(parts, encode_parts(job, parts, context), share);
  });
  share.buckets = buckets.finish();
  return share;
}

void finish_table(EncodeResult& result, std::vector<Twin> twins, const EncodeOptions& options) {
  const Schema& schema = *options.expected.schema;
  Table& table = result.table;
  table.profile = options.profile;
  table.to = model_digest(schema, table.digests);
  if (options.old != nullptr) table.from = model_digest(schema, result.old_digests);
  table.twins = std::move(twins);
  std::ranges::sort(table.twins, {}, &Twin::tensor);
  const TensorDigests& before =
      options.old_digests != nullptr ? *options.old_digests : result.old_digests;
  for (const auto& [tensor, original] : table.twins) {
    if (table.digests[tensor] == table.digests[original] &&
        (before.empty() || before[tensor] == before[original])) {
      continue;
    }
    fail<MismatchError>("tensor {} changed while it was being read. Hold the weights still.",
                        quote(schema[tensor].name));
  }
}

}  // namespace sparsesync
