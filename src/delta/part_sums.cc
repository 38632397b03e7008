#include "delta/part_sums.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "backend/backend.h"
#include "base/fail.h"
#include "tensor/box.h"

namespace sparsesync {
namespace {

void sort_by_block(std::vector<PartSum>& parts) {
  const auto is_earlier = [](const PartSum& a, const PartSum& b) {
    return std::tie(a.tensor, a.box.offset, a.box.extent) <
           std::tie(b.tensor, b.box.offset, b.box.extent);
  };
  if (!std::ranges::is_sorted(parts, is_earlier)) std::ranges::sort(parts, is_earlier);
}

}  // namespace

TensorDigests add_up(const Schema& schema, std::span<const std::size_t> tensors,
                     std::vector<PartSum> parts, OnDoubt on_doubt) {
  sort_by_block(parts);
  TensorDigests digests(schema.size(), kNoDigest);
  auto part = parts.begin();
  for (const std::size_t tensor : tensors) {
    Sum total;
    bool is_known = true;
    std::vector<const Box*> boxes;
    while (part != parts.end() && part->tensor < tensor) ++part;
    for (; part != parts.end() && part->tensor == tensor; ++part) {
      const bool is_replica = !boxes.empty() && *boxes.back() == part->box;
      if (!part->is_known || (is_replica && part->sum != std::prev(part)->sum)) {
        if (on_doubt == OnDoubt::kThrow) {
          fail<MismatchError>("two copies of {} of tensor {} differ. Pass one, or make them equal.",
                              describe(part->box), quote(schema[tensor].name));
        }
        is_known = false;
      }
      if (is_replica) continue;
      boxes.push_back(&part->box);
      total += part->sum;
    }
    require_tiling(schema[tensor].name, schema.cells(tensor), boxes);
    if (is_known) digests[tensor] = tensor_digest(total);
  }
  return digests;
}

std::vector<PartSum> sum_parts(const TensorMap& map, std::span<const Part> parts,
                               CallContext& context) {
  std::vector<PartSum> sums;
  std::vector<Part> pieces;  // Each is of one shard, and its partner is the part that it is of.
  for (const Part& part : parts) {
    for (const std::size_t shard : map.shards(part.tensor)) {
      std::optional<Box> box = intersect(map.source().shards()[shard].box, part.box);
      if (!box || map.is_replica(shard)) continue;
      pieces.push_back({part.tensor, std::move(*box), shard, false, sums.size()});
    }
    sums.push_back({part.tensor, part.box});
  }
  const std::vector<Sum> found = read_parts({map.source(), map.schema()}, pieces, context);
  for (std::size_t i = 0; i < pieces.size(); ++i) sums[pieces[i].partner].sum += found[i];
  return sums;
}

std::vector<PartSum> sum_tensors(const TensorMap& map, std::span<const std::size_t> tensors,
                                 CallContext& context) {
  return sum_parts(map, map.parts(tensors), context);
}

TensorDigests add_up(const Schema& schema, std::vector<PartSum> parts) {
  return add_up(schema, schema.all(), std::move(parts), OnDoubt::kThrow);
}

TensorDigests add_up_partially(TensorDigests digests, std::span<const PartSum> parts) {
  std::map<std::size_t, Sum> totals;
  for (const PartSum& part : parts) totals[part.tensor] += part.sum;
  for (const auto& [tensor, total] : totals) digests[tensor] = tensor_digest(total);
  for (const PartSum& part : parts) {
    if (!part.is_known) digests[part.tensor] = kNoDigest;
  }
  return digests;
}

std::vector<Sum> add_up_blocks(const Cuts& cuts, std::vector<PartSum> parts) {
  sort_by_block(parts);
  std::vector<Sum> sums(cuts.block_count());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const PartSum& part = parts[i];
    const CutGrid* grid = cuts.grid(part.tensor);
    if (grid == nullptr ||
        (i > 0 && parts[i - 1].tensor == part.tensor && parts[i - 1].box == part.box))
      continue;
    grid->for_each_piece(part.box, [&](std::size_t block, const Box&) {
      sums[cuts.first_block(part.tensor) + block] += part.sum;
    });
  }
  return sums;
}

}  // namespace sparsesync
