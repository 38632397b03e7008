#include "delta/digests.h"

namespace sparsesync {
namespace {

// Rounding the scale of a quantized weight would change every value that it scales.
bool is_scale(std::string_view name) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  return last.ends_with("_scale_inv") || last.ends_with("_global_scale") ||
         last.starts_with("weight_scale") || last == "input_scale";
}

DType cast_dtype(const ShardInfo& shard, const DTypeChoice& choice) {
  if (choice.preferred != nullptr) {
    const std::optional<std::size_t> tensor = choice.preferred->find(checkpoint_name(shard.name));
    if (tensor && can_cast(shard.dtype, (*choice.preferred)[*tensor].dtype, choice.casting)) {
      return (*choice.preferred)[*tensor].dtype;
    }
  }
  const bool is_cast = choice.dtype && !is_scale(shard.name) &&
                       can_cast(shard.dtype, *choice.dtype, Casting::kFromAnyFloat);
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

Schema cast_schema(std::vector<ShardInfo> shards, const DTypeChoice& choice) {
  for (ShardInfo& shard : shards) shard.dtype = cast_dtype(shard, choice);
  return Schema::of(shards);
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
    for (const Part& part : parts) shards.push_back(source.shards()[part.shard]);
  } while (source.advance());
  Schema schema = cast_schema(shards, choice);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i].tensor = schema.find(checkpoint_name(shards[i].name)).value();
  }
  TensorDigests digests = add_up(schema, std::move(sums));
  return {std::move(schema), std::move(digests)};
}

}  // namespace sparsesync
