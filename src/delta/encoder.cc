#include "delta/encoder.h"

#include <set>
#include <tuple>

#include "base/fail.h"
#include "delta/twins.h"

namespace sparsesync {
namespace {

class Encoder {
 public:
  Encoder(Source& weights, const EncodeOptions& options, const BucketSink& sink, Work& work)
      : weights_(weights),
        options_(options),
        schema_(*options.expected.schema),
        work_(work),
        buckets_(schema_, static_cast<std::uint64_t>(work.team.rank()), options.bucket_bytes, sink),
        is_twin_(schema_.size()),
        is_started_(schema_.size()) {}

  Contribution run() {
    Intake intake(weights_, options_.expected, share_of(work_.team));
    add_twins(options_.twins);
    do {
      encode_batch(intake.take_batch());
    } while (weights_.advance());
    intake.finish();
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
    if (options_.twins.empty() && work_.team.is_alone()) {
      add_twins(find_tied_twins(weights_.shards(), parts, options_.old, options_.old_digests));
    }
    for (Part& part : parts) {
      is_started_[part.tensor] = true;
      if (!weights_.is_one_pass()) continue;
      part.is_replica = !seen_.emplace(part.tensor, part.box.offset, part.box.extent).second;
    }
    if (options_.step != nullptr) options_.step->bring_near(weights_, parts);
    const EncodeJob job{weights_,         schema_,
                        options_.old,     options_.step,
                        options_.profile, is_twin_,
                        options_.is_lost, std::bind_front(&BucketBuilder::add, &buckets_)};
    const std::vector<EncodedPart> encoded = backend().encode(job, parts, work_);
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
  Work& work_;
  BucketBuilder buckets_;
  std::vector<bool> is_twin_;
  std::vector<bool> is_started_;
  std::set<std::tuple<std::size_t, Shape, Shape>> seen_;
  Contribution result_;
};

}  // namespace

Encoded encode(Source& weights, const EncodeOptions& options, const BucketSink& sink, Work& work) {
  const Schema& schema = *options.expected.schema;
  Encoded encoded = merge_contributions(Encoder(weights, options, sink, work).run(), schema,
                                        options.old == nullptr, work);
  const TensorDigests& before =
      options.old_digests != nullptr ? *options.old_digests : encoded.old_digests;
  for (const auto& [tensor, original] : encoded.table.twins) {
    if (encoded.table.digests[tensor] == encoded.table.digests[original] &&
        (before.empty() || before[tensor] == before[original])) {
      continue;
    }
    fail<MismatchError>("tensor {} changed while it was being read. Hold the weights still.",
                        quote(schema[tensor].name));
  }
  encoded.table.profile = options.profile;
  return encoded;
}

}  // namespace sparsesync
