#include "delta/digests.h"

namespace sparsesync {
namespace {

DType cast_dtype(const ShardInfo& shard, const std::vector<ShardInfo>& others,
                 const DTypeChoice& choice) {
  if (choice.preferred != nullptr) {
    const std::optional<std::size_t> tensor = choice.preferred->find(checkpoint_name(shard.name));
    if (tensor && can_cast(shard.dtype, (*choice.preferred)[*tensor].dtype, choice.casting)) {
      return (*choice.preferred)[*tensor].dtype;
    }
  }
  const bool is_cast = choice.dtype && shard.dtype != choice.dtype &&
                       can_cast(shard.dtype, *choice.dtype, Casting::kFromAnyFloat) &&
                       !choice.is_exact(shard, others);
  return is_cast ? *choice.dtype : shard.dtype;
}

void read_batch(const Source& source, const Schema& schema, std::vector<Part> parts, Sink* sink,
                CallContext& context, std::vector<PartSum>& sums) {
  for (Part& part : parts) {
    if (sink == nullptr || part.is_replica) continue;
    part.partner = sink->admit(schema[part.tensor], part.box, device_of(source, part.shard));
  }
  const std::vector<Sum> found =
      read_parts({.source = source, .schema = schema, .sink = sink}, parts, context);
  for (std::size_t i = 0; i < parts.size(); ++i)
    sums.push_back({parts[i].tensor, parts[i].box, found[i]});
}

}  // namespace

Schema cast_schema(const std::vector<ShardInfo>& shards, const DTypeChoice& choice) {
  std::vector<ShardInfo> cast = shards;
  for (ShardInfo& shard : cast) shard.dtype = cast_dtype(shard, shards, choice);
  return Schema::of(cast);
}

std::vector<PartSum> sum_weights(Source& source, const ExpectedSchema& expected, Sink* sink,
                                 CallContext& context) {
  std::vector<PartSum> sums;
  for_each_batch(source, expected, [&](std::vector<Part> parts) {
    read_batch(source, *expected.schema, std::move(parts), sink, context, sums);
  });
  return sums;
}

// Each batch is read against a schema of its own, and the tensors are numbered at the end.
ModelDigests digest_weights(Source& source, CallContext& context, const DTypeChoice& choice,
                            Sink* sink) {
  std::vector<PartSum> sums;
  std::vector<ShardInfo> shards;
  do {
    const Schema batch = cast_schema(source.shards(), choice);
    const std::vector<Part> parts =
        require_match(source.shards(), {&batch, Casting::kFromAnyFloat});
    read_batch(source, batch, parts, sink, context, sums);
    for (const Part& part : parts) {
      shards.emplace_back(source.shards()[part.shard]).dtype = batch[part.tensor].dtype;
    }
  } while (source.advance());
  Schema schema = Schema::of(shards);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i].tensor = schema.find(checkpoint_name(shards[i].name)).value();
  }
  TensorDigests digests = add_up(schema, std::move(sums));
  return {std::move(schema), std::move(digests)};
}

}  // namespace sparsesync
