#include "delta/part_sums.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "backend/backend.h"
#include "base/fail.h"
#include "tensor/box.h"

namespace sparsesync {
namespace {

// Calls on_doubt(part) for a part that is not known, or that differs from its replica.
template <typename OnDoubt>
TensorDigests add_up_tensors(const Schema& schema, std::span<const std::size_t> tensors,
                             std::vector<PartSum>& parts, OnDoubt on_doubt) {
  std::sort(parts.begin(), parts.end(), [](const PartSum& a, const PartSum& b) {
    return std::tie(a.tensor, a.box.offset, a.box.extent) <
           std::tie(b.tensor, b.box.offset, b.box.extent);
  });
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
        on_doubt(*part);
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

}  // namespace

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
  return add_up_tensors(schema, schema.all(), parts, [&](const PartSum& part) {
    fail<MismatchError>("two copies of {} of tensor {} differ. Pass one, or make them equal.",
                        describe(part.box), quote(schema[part.tensor].name));
  });
}

TensorDigests add_up_some(const Schema& schema, std::span<const std::size_t> tensors,
                          std::vector<PartSum> parts) {
  return add_up_tensors(schema, tensors, parts, [](const PartSum&) {});
}

TensorDigests add_up_partially(TensorDigests digests, std::span<const PartSum> parts) {
  std::map<std::size_t, Sum> totals;
  for (const PartSum& part : parts) totals[part.tensor] += part.sum;
  for (const auto& [tensor, total] : totals) digests[tensor] = tensor_digest(total);
  return digests;
}

}  // namespace sparsesync
