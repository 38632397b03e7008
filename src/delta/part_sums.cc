#include "delta/part_sums.h"

#include <algorithm>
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

std::vector<PartSum> sum_parts(const Layout& layout, std::span<const Part> parts, Work& work) {
  std::vector<PartSum> sums;
  std::vector<Part> pieces;  // Each is of one shard, and its partner is the part that it is of.
  for (const Part& part : parts) {
    for (const std::size_t shard : layout.shards(part.tensor)) {
      std::optional<Box> box = intersect(layout.source().shards()[shard].box, part.box);
      if (!box || layout.is_replica(shard)) continue;
      pieces.push_back({part.tensor, std::move(*box), shard, false, sums.size()});
    }
    sums.push_back({part.tensor, part.box});
  }
  const std::vector<Sum> found = backend().read({layout.source(), layout.schema()}, pieces, work);
  for (std::size_t i = 0; i < pieces.size(); ++i) sums[pieces[i].partner].sum += found[i];
  return sums;
}

std::vector<PartSum> gather_sums(std::vector<PartSum> mine, const Schema& schema, Work& work) {
  if (work.team.is_alone()) return mine;
  Buffer out;
  for (const PartSum& part : mine) {
    put_varint(out, 2 * part.tensor + (part.is_known ? 1 : 0));
    put_box(out, part.box);
    put_fixed(out, part.sum);
  }
  std::vector<PartSum> all;
  for (const Buffer& message : work.team.gather(std::move(out), work.deadline)) {
    for (WireReader reader(message, kRankMessage); !reader.at_end();) {
      const std::uint64_t tagged = reader.varint();
      if (tagged / 2 >= schema.size()) reader.reject("it names an unknown tensor");
      all.push_back({tagged / 2, take_box(reader, whole_box(schema.cells(tagged / 2))),
                     reader.fixed<Sum>(), tagged % 2 == 1});
    }
  }
  return all;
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

TensorDigests digest_tensors(const Layout& layout, std::span<const std::size_t> held, Work& work) {
  return add_up_some(layout.schema(), held, sum_parts(layout, held_parts(layout, held), work));
}

TensorDigests digest_together(const Layout& layout, std::span<const std::size_t> tensors,
                              Work& work) {
  const Schema& schema = layout.schema();
  return add_up_some(
      schema, tensors,
      gather_sums(sum_parts(layout, held_parts(layout, tensors), work), schema, work));
}

}  // namespace sparsesync
