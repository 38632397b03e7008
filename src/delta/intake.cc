#include "delta/intake.h"

#include <tuple>

#include "base/raw.h"
#include "kernels/cast.h"

namespace sparsesync {
namespace {

void require_no_overlap(const Schema& schema, std::span<const Part> parts) {
  std::vector<const Box*> boxes;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!repeats_previous(parts, i)) boxes.push_back(&parts[i].box);
    if (i + 1 < parts.size() && parts[i + 1].tensor == parts[i].tensor) continue;
    require_disjoint(schema[parts[i].tensor].name, boxes);
    boxes.clear();
  }
}

DType cast_dtype(const ShardInfo& shard, const SurveyOptions& options) {
  if (options.preferred != nullptr) {
    const std::optional<std::size_t> tensor = options.preferred->find(checkpoint_name(shard.name));
    if (tensor &&
        can_cast(shard.dtype, (*options.preferred)[*tensor].dtype, options.expected.casting)) {
      return (*options.preferred)[*tensor].dtype;
    }
  }
  const bool is_cast =
      options.dtype && can_cast(shard.dtype, *options.dtype, Casting::kFromAnyFloat);
  return is_cast ? *options.dtype : shard.dtype;
}

Schema cast_schema(std::vector<ShardInfo> shards, const SurveyOptions& options) {
  for (ShardInfo& shard : shards) shard.dtype = cast_dtype(shard, options);
  return Schema::of(shards);
}

Bytes read_as(const Source& source, std::size_t shard, const Box& box, DType dtype) {
  thread_local Buffer read_scratch;
  thread_local Buffer cast_scratch;
  const Bytes cells = source.read(shard, box, read_scratch);
  const DType given = source.shards()[shard].dtype;
  if (given == dtype) return cells;
  const std::size_t count = volume(box.extent);
  std::uint8_t* out = room_for(cast_scratch, count * cell_bytes(dtype));
  kernels::cast_cells(given, cells.data(), count, dtype, out);
  return {out, count * cell_bytes(dtype)};
}

void read_batch(const Source& source, const Schema& schema, std::span<const Part> parts, Sink* sink,
                Work& work, std::vector<PartSum>& sums) {
  const std::size_t first = sums.size();
  std::vector<std::size_t> slots;
  for (const Part& part : parts) {
    sums.push_back({part.tensor, part.box});
    if (sink != nullptr) slots.push_back(sink->admit(schema[part.tensor]));
  }
  map_chunks(
      schema, parts, work, "reading the weights",
      [&](const Chunk& chunk) {
        const TensorSpec& tensor = schema[chunk.tensor];
        const Bytes cells = read_as(source, parts[chunk.part].shard, chunk.box, tensor.dtype);
        if (sink != nullptr && !repeats_previous(parts, chunk.part)) {
          sink->overwrite(slots[chunk.part], chunk.box, cells);
        }
        return BoxSums(tensor, chunk.box).of_cells(cells);
      },
      [&](const Chunk& chunk, const Sum& sum) { sums[first + chunk.part].sum += sum; });
}

Survey survey_expected(Source& source, Work& work, const SurveyOptions& options) {
  const Schema& schema = *options.expected.schema;
  Intake intake(source, options.expected);
  std::vector<PartSum> sums;
  do {
    read_batch(source, schema, intake.take_batch(), options.copy_to, work, sums);
  } while (source.advance());
  intake.finish();
  return {schema, add_up(schema, std::move(sums))};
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

Intake::Intake(const Source& source, const Expectation& expected, bool is_partial)
    : source_(source),
      expected_(expected),
      is_partial_(is_partial),
      given_names_(expected.schema->size()) {}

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
  require_no_overlap(schema, parts);
  return parts;
}

void Intake::finish() const {
  Differences differences;
  list_missing(differences);
  differences.require_none(expected_.sides);
}

void Intake::list_missing(Differences& differences) const {
  for (std::size_t tensor = 0; tensor < given_names_.size() && !is_partial_; ++tensor) {
    if (!given_names_[tensor]) differences.missing.push_back((*expected_.schema)[tensor].name);
  }
}

Survey survey(Source& source, Work& work, const SurveyOptions& options) {
  return options.expected.schema != nullptr ? survey_expected(source, work, options)
                                            : survey_unknown(source, work, options);
}

TensorDigests digest_tensors(const Layout& layout, const std::vector<std::size_t>& held,
                             Work& work) {
  const Schema& schema = layout.schema();
  std::vector<Sum> sums(schema.size());
  map_chunks(
      schema, whole_parts(schema, held), work, "reading the weights",
      [&](const Chunk& chunk) {
        thread_local Buffer scratch;
        return BoxSums(schema[chunk.tensor], chunk.box)
            .of_cells(layout.read(chunk.tensor, chunk.box, scratch));
      },
      [&](const Chunk& chunk, const Sum& sum) { sums[chunk.tensor] += sum; });
  TensorDigests digests(schema.size());
  for (const std::size_t tensor : held) digests[tensor] = tensor_digest(sums[tensor]);
  return digests;
}

}  // namespace sparsesync
