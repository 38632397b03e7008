#include "delta/encoder.h"

#include <set>
#include <tuple>

#include "base/fail.h"
#include "delta/twins.h"

namespace sparsesync {
namespace {

class Encoder {
 public:
  Encoder(Source& weights, const EncodeOptions& options, const BucketSink& sink,
          CallContext& context)
      : weights_(weights),
        options_(options),
        schema_(*options.expected.schema),
        context_(context),
        buckets_(schema_, options.writer, options.bucket_bytes, sink),
        is_twin_(schema_.size()),
        is_started_(schema_.size()) {}

  EncodedShare run() {
    add_twins(options_.twins);
    for_each_batch(weights_, options_.expected,
                   [&](std::vector<Part> parts) { encode_batch(std::move(parts)); });
    result_.buckets = buckets_.finish();
    return std::move(result_);
  }

 private:
  void add_twins(const std::vector<Twin>& twins) {
    for (const Twin& twin : twins) {
      // Tied tensors may be cast to different dtypes, or have come in an earlier batch.
      if (!are_alike(schema_[twin.tensor], schema_[twin.original]) || is_started_[twin.tensor] ||
          is_started_[twin.original]) {
        continue;
      }
      is_twin_[twin.tensor] = true;
      result_.twins.push_back(twin);
    }
  }

  void encode_batch(std::vector<Part> parts) {
    if (options_.twins.empty() && options_.expected.coverage == Coverage::kWhole) {
      add_twins(
          find_tied_twins(find_ties(weights_.shards(), parts), options_.old, options_.old_digests));
    }
    for (Part& part : parts) {
      is_started_[part.tensor] = true;
      if (!weights_.is_one_pass()) continue;
      part.is_replica = !seen_.emplace(part.tensor, part.box.offset, part.box.extent).second;
    }
    const EncodeJob job{weights_,         schema_,  options_.old,     options_.undo_log,
                        options_.profile, is_twin_, options_.is_lost, buckets_};
    const std::vector<EncodedPart> encoded = backend().encode(job, parts, context_);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      result_.changed += encoded[i].changed;
      result_.new_sums.push_back({parts[i].tensor, parts[i].box, encoded[i].new_sum});
      if (parts[i].is_replica) continue;
      result_.old_sums.push_back({parts[i].tensor, parts[i].box, encoded[i].old_sum});
    }
  }

  Source& weights_;
  const EncodeOptions& options_;
  const Schema& schema_;
  CallContext& context_;
  BucketBuilder buckets_;
  std::vector<bool> is_twin_;
  std::vector<bool> is_started_;
  std::set<std::tuple<std::size_t, Shape, Shape>> seen_;
  EncodedShare result_;
};

}  // namespace

EncodedShare encode(Source& weights, const EncodeOptions& options, const BucketSink& sink,
                    CallContext& context) {
  return Encoder(weights, options, sink, context).run();
}

EncodeResult make_table(EncodedShare all, const EncodeOptions& options) {
  const Schema& schema = *options.expected.schema;
  EncodeResult result{{.profile = options.profile,
                       .digests = add_up(schema, std::move(all.new_sums)),
                       .twins = std::move(all.twins),
                       .buckets = std::move(all.buckets)},
                      all.changed};
  Table& table = result.table;
  table.to = model_digest(schema, table.digests);
  if (options.old != nullptr) {
    result.old_digests = add_up(schema, std::move(all.old_sums));
    table.from = model_digest(schema, result.old_digests);
  }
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
  return result;
}

}  // namespace sparsesync
