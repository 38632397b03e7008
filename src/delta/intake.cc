#include "delta/intake.h"

#include <tuple>

#include "base/raw.h"
#include "kernels/cast.h"

namespace sparsesync {
namespace {

void require_no_overlap(const Schema& schema, std::span<const Part> parts) {
  std::vector<const Box*> boxes;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].is_replica) boxes.push_back(&parts[i].box);
    if (i + 1 < parts.size() && parts[i + 1].tensor == parts[i].tensor) continue;
    require_disjoint(schema[parts[i].tensor].name, boxes);
    boxes.clear();
  }
}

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

void read_batch(const Source& source, const Schema& schema, std::span<const Part> parts, Sink* sink,
                Work& work, std::vector<PartSum>& sums) {
  const std::size_t first = sums.size();
  std::vector<std::size_t> slots;
  for (const Part& part : parts) {
    sums.push_back({part.tensor, part.box});
    if (sink != nullptr)
      slots.push_back(part.is_replica ? 0 : sink->admit(schema[part.tensor], part.box));
  }
  map_chunks(
      schema, parts, work, "reading the weights",
      [&](const Chunk& chunk) {
        const TensorSpec& tensor = schema[chunk.tensor];
        thread_local Buffer scratch;
        const Bytes cells =
            read_as(source, parts[chunk.part].shard, chunk.box, tensor.dtype, scratch);
        if (sink != nullptr && !parts[chunk.part].is_replica) {
          sink->overwrite(slots[chunk.part], chunk.box, cells);
        }
        return BoxSums(tensor, chunk.box).of_cells(cells);
      },
      [&](const Chunk& chunk, const Sum& sum) { sums[first + chunk.part].sum += sum; });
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

Bytes cast_to(DType to, DType from, Bytes cells, Buffer& scratch) {
  if (to == from) return cells;
  const std::size_t count = cells.size() / cell_bytes(from);
  kernels::cast_cells(from, cells.data(), count, to, room_for(scratch, count * cell_bytes(to)));
  return {scratch.data(), count * cell_bytes(to)};
}

Bytes read_as(const Source& source, std::size_t shard, const Box& box, DType dtype,
              Buffer& scratch) {
  const DType given = source.shards()[shard].dtype;
  thread_local Buffer uncast;
  return cast_to(dtype, given, source.read(shard, box, given == dtype ? scratch : uncast), scratch);
}

void require_expected(const std::vector<ShardInfo>& shards, const Expectation& expected) {
  Differences differences;
  match_shards(shards, *expected.schema, expected.casting, differences);
  const Schema given = Schema::of(shards);
  for (const TensorSpec& tensor : expected.schema->tensors()) {
    if (!given.find(tensor.name)) differences.missing.push_back(tensor.name);
  }
  differences.require_none(expected.sides);
}

Intake::Intake(const Source& source, const Expectation& expected, Share share)
    : source_(source), expected_(expected), share_(share), given_names_(expected.schema->size()) {}

std::vector<Part> Intake::take_batch() {
  const Schema& schema = *expected_.schema;
  const std::vector<ShardInfo>& shards = source_.shards();
  Differences differences;
  const auto tensors = match_shards(shards, schema, expected_.casting, differences);
  std::vector<Part> parts;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    const std::string& name = shards[shard].name;
    // A tensor of the wrong shape is not missing as well.
    const auto named = tensors[shard] ? tensors[shard] : schema.find(checkpoint_name(name));
    if (!named) continue;
    std::optional<std::string>& earlier = given_names_[*named];
    if (earlier && *earlier != name) fail_name_clash(*earlier, name);
    earlier = name;
    if (tensors[shard]) parts.push_back({*named, shards[shard].box, shard});
  }
  if (!source_.is_one_pass()) list_missing(differences);
  differences.require_none(expected_.sides);
  std::sort(parts.begin(), parts.end(), [](const Part& a, const Part& b) {
    return std::tie(a.tensor, a.box.offset, a.box.extent, a.shard) <
           std::tie(b.tensor, b.box.offset, b.box.extent, b.shard);
  });
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i].is_replica =
        expected_.division != nullptr
            ? expected_.division->is_replica[parts[i].shard]
            : i > 0 && parts[i].tensor == parts[i - 1].tensor && parts[i].box == parts[i - 1].box;
  }
  require_no_overlap(schema, parts);
  return parts;
}

void Intake::finish() const {
  Differences differences;
  list_missing(differences);
  differences.require_none(expected_.sides);
}

void Intake::list_missing(Differences& differences) const {
  for (std::size_t tensor = 0; tensor < given_names_.size() && share_ == Share::kWhole; ++tensor) {
    if (!given_names_[tensor]) differences.missing.push_back((*expected_.schema)[tensor].name);
  }
}

Survey survey(Source& source, Work& work, const SurveyOptions& options) {
  return options.expected.schema != nullptr ? survey_expected(source, work, options)
                                            : survey_unknown(source, work, options);
}

}  // namespace sparsesync
