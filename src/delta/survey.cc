#include "delta/survey.h"

#include "delta/part_sums.h"

namespace sparsesync {
namespace {

// Rounding the scale of a quantized weight would change every value that it scales.
bool is_scale(std::string_view name) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  return last.ends_with("_scale_inv") || last.ends_with("_global_scale") ||
         last.starts_with("weight_scale") || last == "input_scale";
}

DType cast_dtype(const ShardInfo& shard, const SurveyOptions& options) {
  if (options.preferred != nullptr) {
    const std::optional<std::size_t> tensor = options.preferred->find(checkpoint_name(shard.name));
    if (tensor &&
        can_cast(shard.dtype, (*options.preferred)[*tensor].dtype, options.expected.casting)) {
      return (*options.preferred)[*tensor].dtype;
    }
  }
  const bool is_cast = options.dtype && !is_scale(shard.name) &&
                       can_cast(shard.dtype, *options.dtype, Casting::kFromAnyFloat);
  return is_cast ? *options.dtype : shard.dtype;
}

void read_batch(const Source& source, const Schema& schema, std::vector<Part> parts, Sink* sink,
                Work& work, std::vector<PartSum>& sums) {
  for (Part& part : parts) {
    if (sink == nullptr || part.is_replica) continue;
    part.partner = sink->admit(schema[part.tensor], part.box, device_of(source, part.shard));
  }
  const std::vector<Sum> found =
      backend().read({.source = source, .schema = schema, .sink = sink}, parts, work);
  for (std::size_t i = 0; i < parts.size(); ++i)
    sums.push_back({parts[i].tensor, parts[i].box, found[i]});
}

Survey survey_expected(Source& source, Work& work, const SurveyOptions& options) {
  const Schema& schema = *options.expected.schema;
  Intake intake(source, options.expected, share_of(work.team));
  std::vector<PartSum> sums;
  do {
    read_batch(source, schema, intake.take_batch(), options.copy_to, work, sums);
  } while (source.advance());
  intake.finish();
  return {schema, add_up(schema, gather_sums(std::move(sums), schema, work))};
}

// Each batch is read against a schema of its own, and the tensors are numbered at the end.
Survey survey_unknown(Source& source, Work& work, const SurveyOptions& options) {
  std::vector<PartSum> sums;
  std::vector<ShardInfo> shards;
  do {
    const Schema batch = cast_schema(source.shards(), options);
    const std::vector<Part> parts = Intake(source, {&batch, Casting::kFromAnyFloat}).take_batch();
    read_batch(source, batch, parts, options.copy_to, work, sums);
    for (const Part& part : parts) shards.push_back(source.shards()[part.shard]);
  } while (source.advance());
  Schema schema = cast_schema(shards, options);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i].tensor = schema.find(checkpoint_name(shards[i].name)).value();
  }
  TensorDigests digests = add_up(schema, std::move(sums));
  return {std::move(schema), std::move(digests)};
}

}  // namespace

Schema cast_schema(std::vector<ShardInfo> shards, const SurveyOptions& options) {
  for (ShardInfo& shard : shards) shard.dtype = cast_dtype(shard, options);
  return Schema::of(shards);
}

Survey survey(Source& source, Work& work, const SurveyOptions& options) {
  return options.expected.schema != nullptr ? survey_expected(source, work, options)
                                            : survey_unknown(source, work, options);
}

}  // namespace sparsesync
