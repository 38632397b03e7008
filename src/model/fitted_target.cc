#include "model/fitted_target.h"

#include <algorithm>
#include <map>

#include "backend/host/reading.h"
#include "base/fail.h"
#include "base/lent_buffer.h"
#include "base/raw.h"
#include "model/names.h"
#include "model/padding.h"

namespace sparsesync {
namespace {

// What an FP32 cell reads as if 16 bits cannot hold it. It is a NaN in both BF16 and F16.
constexpr std::uint16_t kInexact = 0xFFFF;

// Returns whether every cell was exact.
bool narrow_exactly(Bytes wide, DType to, std::uint8_t* out) {
  const LentBuffer for_narrow;
  const LentBuffer for_restored;
  const std::size_t count = wide.size() / 4;
  const std::uint8_t* narrow = cast_to(to, DType::kF32, wide, *for_narrow).data();
  const std::uint8_t* restored =
      cast_to(DType::kF32, to, {narrow, 2 * count}, *for_restored).data();
  bool is_exact = true;
  for (std::size_t i = 0; i < count; ++i) {
    const auto bits = load<std::uint32_t>(wide.data(), i);
    // A cast to BF16 would lose a NaN's payload.
    const bool fits =
        to == DType::kBF16 ? bits % 0x10000 == 0 : bits == load<std::uint32_t>(restored, i);
    const auto cell = to == DType::kBF16 ? static_cast<std::uint16_t>(bits >> 16)
                                         : load<std::uint16_t>(narrow, i);
    store(out, i, fits ? cell : kInexact);
    is_exact = is_exact && fits;
  }
  return is_exact;
}

Buffer convert(const Buffer& cells, DType from, DType to) {
  Buffer out(cells.size() / cell_bytes(from) * cell_bytes(to));
  if (to == DType::kF32) {
    cast_to(to, from, cells, out);
  } else {
    narrow_exactly(cells, to, out.data());
  }
  return out;
}

ShardInfo view_as(const Source& weights, std::size_t shard, const TensorSpec& tensor) {
  ShardInfo view = weights.shards()[shard];
  if (differ_in_rows(tensor, view.shape) && view.shape[0] > tensor.shape[0]) {
    view = without_padding(weights, shard, tensor,
                           "Otherwise give the worker the trainer's vocabulary.");
  }
  if (can_cast(view.dtype, tensor.dtype, Casting::kFromF32) ||
      can_cast(tensor.dtype, view.dtype, Casting::kFromF32)) {
    view.dtype = tensor.dtype;
  }
  return view;
}

}  // namespace

FittedTarget::FittedTarget(Target& weights, const Schema& schema)
    : Viewing(weights), weights_(weights), seen_(weights.shards()) {
  const std::vector<ShardInfo> named = with_names_of(schema, seen_);
  // A tied tensor that the schema has under its other name must be seen alike under both.
  std::map<std::size_t, std::size_t> tensor_in_memory;
  for (std::size_t shard = 0; shard < named.size(); ++shard) {
    if (const auto found = schema.find(named[shard].name))
      tensor_in_memory.emplace(named[shard].tied_to.value_or(shard), *found);
  }
  for (std::size_t shard = 0; shard < named.size(); ++shard) {
    const auto tied = tensor_in_memory.find(named[shard].tied_to.value_or(shard));
    ShardInfo view = tied == tensor_in_memory.end()
                         ? named[shard]
                         : view_as(weights, shard,
                                   schema[schema.find(named[shard].name).value_or(tied->second)]);
    view.name = named[shard].name;
    views.add(weights, shard, std::move(view));
  }
  views.keep_ties();
}

bool FittedTarget::is_narrower(std::size_t shard) const {
  return is_converted(shard) && views.shards()[shard].dtype == DType::kF32;
}

void FittedTarget::require_room_for(std::size_t shard, Bytes cells) const {
  const LentBuffer narrow;
  if (narrow_exactly(cells, seen_[shard].dtype, room_for(*narrow, cells.size() / 2))) return;
  fail<MismatchError>(
      "tensor {0} is {1} in the worker, which cannot hold the F32 values of this version. Keep it "
      "in F32, or have the publisher start the stream with the dtype {1}.",
      quote(seen_[shard].name), dtype_name(seen_[shard].dtype));
}

const std::vector<ShardInfo>& FittedTarget::shards() const {
  static const std::vector<ShardInfo> kNone;
  return has_moved_on_ ? kNone : views.shards();
}

Bytes FittedTarget::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  if (!is_converted(shard) || is_narrower(shard)) return views.read(shard, box, scratch);
  const LentBuffer for_wide;
  const Bytes wide = weights_.read(shard, box, *for_wide);
  std::uint8_t* out = room_for(scratch, wide.size() / 2);
  if (!narrow_exactly(wide, views.shards()[shard].dtype, out)) has_inexact_cells_ = true;
  return {out, wide.size() / 2};
}

std::optional<Residence> FittedTarget::residence(std::size_t shard) const {
  return is_converted(shard) ? std::nullopt : views.residence(shard);
}

void FittedTarget::begin(bool undoable) {
  weights_.begin(undoable);
  has_moved_on_ = weights_.shards() != seen_;
}

BlockPatch FittedTarget::converted(const BlockPatch& patch, Direction direction) const {
  const DType sent = views.shards()[patch.shard].dtype;
  const DType own = seen_[patch.shard].dtype;
  BlockPatch result{patch.shard, patch.box, patch.positions, convert(patch.old_bits, sent, own),
                    convert(patch.new_bits, sent, own)};
  if (!has_inexact_cells_ || own != DType::kF32) return result;
  // The old bits of an inexact cell are whatever it holds. Going back, it stays as it is.
  Buffer scratch;
  const std::uint8_t* live = direction == Direction::kForward
                                 ? weights_.read(patch.shard, patch.box, scratch).data()
                                 : nullptr;
  for (std::size_t i = 0; i < patch.old_bits.size() / 2; ++i) {
    if (load<std::uint16_t>(patch.old_bits.data(), i) != kInexact) continue;
    store(result.old_bits.data(), i,
          live != nullptr
              ? load<std::uint32_t>(live, patch.positions.empty() ? i : patch.positions[i])
              : load<std::uint32_t>(result.new_bits.data(), i));
  }
  return result;
}

std::uint64_t FittedTarget::write(std::span<const BlockPatch> patches, Direction direction) {
  const auto is_plain = [&](const BlockPatch& patch) { return !is_converted(patch.shard); };
  std::uint64_t foreign = 0;
  while (!patches.empty()) {
    const auto plain =
        static_cast<std::size_t>(std::ranges::find_if_not(patches, is_plain) - patches.begin());
    foreign += plain != 0 ? weights_.write(patches.first(plain), direction)
                          : weights_.write(std::array{converted(patches[0], direction)}, direction);
    patches = patches.subspan(std::max<std::size_t>(plain, 1));
  }
  return foreign;
}

}  // namespace sparsesync
