#include "tensor/matching.h"

#include <algorithm>
#include <tuple>

#include "base/fail.h"
#include "tensor/box.h"
#include "tensor/dtype.h"

namespace sparsesync {
namespace {

// For each tensor, the name that its shards go by. It is empty until one has come.
using GivenNames = std::vector<std::optional<std::string>>;

void list_unknown(const std::vector<ShardInfo>& shards, const std::vector<bool>& is_known,
                  Differences& differences) {
  std::vector<bool> memory_is_known(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i) {
    if (is_known[i]) memory_is_known[shards[i].tied_to.value_or(i)] = true;
  }
  for (std::size_t i = 0; i < shards.size(); ++i) {
    if (memory_is_known[shards[i].tied_to.value_or(i)]) continue;
    // An empty shard has no memory to show a tie by. The ranks that hold the rest can tell.
    if (volume(shards[i].box.extent) == 0 && volume(shards[i].shape) != 0) continue;
    if (differences.unknown.empty() || differences.unknown.back() != shards[i].name) {
      differences.unknown.push_back(shards[i].name);
    }
  }
}

void list_missing(const GivenNames& names, const ExpectedSchema& expected,
                  Differences& differences) {
  if (expected.coverage == Coverage::kPart) return;
  for (std::size_t tensor = 0; tensor < names.size(); ++tensor) {
    if (!names[tensor]) differences.missing.push_back((*expected.schema)[tensor].name);
  }
}

void sort_and_mark_replicas(std::vector<Part>& parts, const std::vector<bool>* replicas) {
  std::stable_sort(parts.begin(), parts.end(), is_earlier_block);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i].is_replica = replicas != nullptr ? (*replicas)[parts[i].shard]
                                              : i > 0 && parts[i].tensor == parts[i - 1].tensor &&
                                                    parts[i].box == parts[i - 1].box;
  }
}

ShardMatch match_batch(const std::vector<ShardInfo>& shards, const ExpectedSchema& expected,
                       GivenNames& names) {
  ShardMatch match;
  std::vector<bool> is_known(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const ShardInfo& shard = shards[i];
    const std::optional<std::size_t> tensor = expected.schema->find(checkpoint_name(shard.name));
    if (!tensor) continue;
    is_known[i] = true;
    std::optional<std::string>& name = names[*tensor];
    if (name && *name != shard.name) fail_name_clash(*name, shard.name);
    name = shard.name;
    const TensorSpec& spec = (*expected.schema)[*tensor];
    if (shard.shape == spec.shape && can_cast(shard.dtype, spec.dtype, expected.casting)) {
      match.parts.push_back({*tensor, shard.box, i});
    } else {
      if (shard.shape == spec.shape) match.differences.has_other_dtypes = true;
      match.differences.unlike.push_back(
          fmt::format(" Tensor {} is {} where {} is expected.", quote(spec.name),
                      describe(shard.dtype, shard.shape), describe(spec.dtype, spec.shape)));
    }
  }
  list_unknown(shards, is_known, match.differences);
  sort_and_mark_replicas(match.parts, expected.replicas);
  return match;
}

std::vector<Part> checked_parts(ShardMatch match, const ExpectedSchema& expected) {
  match.differences.require_none(expected.wording);
  require_no_overlap(*expected.schema, match.parts);
  return std::move(match.parts);
}

}  // namespace

bool can_cast(DType from, DType to, Casting casting) {
  if (from == to) return true;
  if (casting == Casting::kNone || (to != DType::kBF16 && to != DType::kF16)) return false;
  return from == DType::kF32 ||
         (casting == Casting::kFromAnyFloat &&
          (from == DType::kF64 || from == DType::kF16 || from == DType::kBF16));
}

void require_cast_dtype(std::optional<DType> dtype) {
  if (!dtype || dtype == DType::kBF16 || dtype == DType::kF16) return;
  fail<std::invalid_argument>("dtype must be BF16 or F16, not {}", dtype_name(*dtype));
}

bool is_earlier_block(const Part& a, const Part& b) {
  return std::tie(a.tensor, a.box.offset, a.box.extent) <
         std::tie(b.tensor, b.box.offset, b.box.extent);
}

void Differences::require_none(const MismatchWording& wording) const {
  if (!any()) return;
  std::string message =
      fmt::format("the tensors of {} do not match {}.", wording.given, wording.expected);
  if (!missing.empty())
    message += fmt::format(" Only in {}: {}.", wording.expected, quote_some(missing));
  if (!unknown.empty())
    message += fmt::format(" Only in {}: {}.", wording.given, quote_some(unknown));
  for (std::size_t i = 0; i < std::min<std::size_t>(unlike.size(), 3); ++i) message += unlike[i];
  if (unlike.size() > 3) message += fmt::format(" {} more differ so.", unlike.size() - 3);
  if (has_other_dtypes && !wording.dtype_remedy.empty())
    message.append(" ").append(wording.dtype_remedy);
  fail<MismatchError>("{} {}", message, wording.remedy);
}

ShardMatch match_shards(const std::vector<ShardInfo>& shards, const ExpectedSchema& expected) {
  GivenNames names(expected.schema->size());
  ShardMatch match = match_batch(shards, expected, names);
  list_missing(names, expected, match.differences);
  return match;
}

std::vector<Part> require_match(const std::vector<ShardInfo>& shards,
                                const ExpectedSchema& expected) {
  return checked_parts(match_shards(shards, expected), expected);
}

void for_each_batch(Source& source, const ExpectedSchema& expected,
                    const std::function<void(std::vector<Part>)>& visit) {
  GivenNames names(expected.schema->size());
  do {
    ShardMatch match = match_batch(source.shards(), expected, names);
    if (!source.is_one_pass()) list_missing(names, expected, match.differences);
    visit(checked_parts(std::move(match), expected));
  } while (source.advance());
  Differences differences;
  list_missing(names, expected, differences);
  differences.require_none(expected.wording);
}

void require_no_overlap(const Schema& schema, std::span<const Part> parts) {
  std::vector<const Box*> boxes;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].is_replica) boxes.push_back(&parts[i].box);
    if (i + 1 < parts.size() && parts[i + 1].tensor == parts[i].tensor) continue;
    require_disjoint(schema[parts[i].tensor].name, boxes);
    boxes.clear();
  }
}

Ties find_ties(const std::vector<ShardInfo>& shards, std::span<const Part> parts) {
  Ties ties;
  std::vector<std::optional<std::size_t>> first_in_memory(shards.size());
  for (const Part& part : parts) {
    auto& first = first_in_memory[shards[part.shard].tied_to.value_or(part.shard)];
    if (!first) first = part.tensor;
    if (first != part.tensor) ties[part.tensor] = *first;
  }
  return ties;
}

}  // namespace sparsesync
