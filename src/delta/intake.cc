#include "delta/intake.h"

#include <tuple>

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

}  // namespace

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

}  // namespace sparsesync
