#include "tensor/layout.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/raw.h"
#include "tensor/box.h"
#include "tensor/dtype.h"

namespace sparsesync {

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

void Differences::require_none(const Sides& sides) const {
  if (!any()) return;
  std::string message =
      fmt::format("the tensors of {} do not match {}.", sides.given, sides.expected);
  if (!missing.empty())
    message += fmt::format(" Only in {}: {}.", sides.expected, quote_some(missing));
  if (!unknown.empty())
    message += fmt::format(" Only in {}: {}.", sides.given, quote_some(unknown));
  for (std::size_t i = 0; i < std::min<std::size_t>(unlike.size(), 3); ++i) message += unlike[i];
  if (unlike.size() > 3) message += fmt::format(" {} more differ so.", unlike.size() - 3);
  fail<MismatchError>("{} {}", message, sides.remedy);
}

std::vector<std::optional<std::size_t>> match_shards(const std::vector<ShardInfo>& shards,
                                                     const Schema& schema, Casting casting,
                                                     Differences& differences) {
  std::vector<std::optional<std::size_t>> tensors(shards.size());
  std::vector<bool> memory_is_named(shards.size());
  std::vector<std::size_t> unknown;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const ShardInfo& shard = shards[i];
    const std::optional<std::size_t> tensor = schema.find(checkpoint_name(shard.name));
    if (!tensor) {
      unknown.push_back(i);
      continue;
    }
    memory_is_named[shard.tied_to.value_or(i)] = true;
    const TensorSpec& spec = schema[*tensor];
    if (shard.shape == spec.shape && can_cast(shard.dtype, spec.dtype, casting)) {
      tensors[i] = tensor;
    } else {
      differences.unlike.push_back(fmt::format(" Tensor {} is {} where {} is expected.",
                                               quote(spec.name), describe(shard.dtype, shard.shape),
                                               describe(spec.dtype, spec.shape)));
    }
  }
  for (const std::size_t i : unknown) {
    // An empty shard has no memory to show a tie by. The ranks that hold the rest can tell.
    const bool is_empty_part = volume(shards[i].box.extent) == 0 && volume(shards[i].shape) != 0;
    if (is_empty_part || memory_is_named[shards[i].tied_to.value_or(i)]) continue;
    if (differences.unknown.empty() || differences.unknown.back() != shards[i].name) {
      differences.unknown.push_back(shards[i].name);
    }
  }
  return tensors;
}

Layout::Layout(const Source& source, const Schema& schema, const Schema* only, Share share)
    : source_(source),
      schema_(schema),
      shards_(schema.size()),
      is_replica_(source.shards().size()),
      is_split_(schema.size()) {
  const Schema& wanted = only != nullptr ? *only : schema;
  const auto place = [&](std::size_t tensor) {
    return only != nullptr ? schema.find(wanted[tensor].name).value() : tensor;
  };
  const auto tensors = match_shards(source.shards(), wanted, Casting::kNone, differences_);
  if (only != nullptr) differences_.unknown.clear();
  for (std::size_t shard = 0; shard < tensors.size(); ++shard) {
    if (tensors[shard]) shards_[place(*tensors[shard])].push_back(shard);
  }
  std::optional<Schema> given;
  for (std::size_t tensor = 0; tensor < wanted.size(); ++tensor) {
    if (holds(place(tensor))) {
      check_tiling(place(tensor), share);
      continue;
    }
    if (share == Share::kPart) continue;
    if (!given) given = Schema::of(source.shards());
    if (!given->find(wanted[tensor].name)) differences_.missing.push_back(wanted[tensor].name);
  }
}

void Layout::check_tiling(std::size_t tensor, Share share) {
  const std::vector<ShardInfo>& all = source_.shards();
  const std::vector<std::size_t>& mine = shards_[tensor];
  std::set<std::pair<Shape, Shape>> seen;
  std::vector<const Box*> boxes;
  for (const std::size_t shard : mine) {
    const ShardInfo& info = all[shard];
    if (info.name != all[mine[0]].name) fail_name_clash(all[mine[0]].name, info.name);
    is_replica_[shard] = mine.size() > 1 && !seen.emplace(info.box.offset, info.box.extent).second;
    if (!is_replica_[shard]) boxes.push_back(&info.box);
  }
  if (share == Share::kWhole) {
    return require_tiling(schema_[tensor].name, schema_.cells(tensor), boxes);
  }
  is_split_[tensor] = total_volume(boxes) != volume(schema_.cells(tensor));
  require_disjoint(schema_[tensor].name, std::move(boxes));
}

std::vector<std::size_t> Layout::held() const {
  std::vector<std::size_t> tensors;
  for (std::size_t tensor = 0; tensor < shards_.size(); ++tensor) {
    if (holds(tensor)) tensors.push_back(tensor);
  }
  return tensors;
}

std::optional<std::size_t> Layout::memory_id(std::size_t tensor) const {
  if (shards_[tensor].size() != 1) return std::nullopt;
  const std::size_t shard = shards_[tensor][0];
  return source_.shards()[shard].tied_to.value_or(shard);
}

std::optional<std::size_t> Layout::shard_with(std::size_t tensor, const Box& box) const {
  for (const std::size_t shard : shards_[tensor]) {
    if (contains(source_.shards()[shard].box, box)) return shard;
  }
  return std::nullopt;
}

Bytes Layout::read(std::size_t tensor, const Box& box, Buffer& scratch) const {
  if (const auto shard = shard_with(tensor, box)) return source_.read(*shard, box, scratch);
  const std::vector<ShardInfo>& all = source_.shards();
  const std::size_t width = cell_bytes(schema_[tensor].dtype);
  const std::size_t bytes = volume(box.extent) * width;
  std::uint8_t* out = room_for(scratch, bytes);
  Buffer piece_scratch;
  for (const std::size_t shard : shards_[tensor]) {
    const std::optional<Box> piece = intersect(all[shard].box, box);
    if (!piece || is_replica_[shard]) continue;
    StridedBox(*piece, box, width).spread(source_.read(shard, *piece, piece_scratch).data(), out);
  }
  return {out, bytes};
}

}  // namespace sparsesync
