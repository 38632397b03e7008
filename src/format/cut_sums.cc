#include "format/cut_sums.h"

#include <algorithm>
#include <map>

#include "base/bounds.h"
#include "format/frame.h"
#include "tensor/dtype.h"

namespace sparsesync {
namespace {

void put_grid(Buffer& out, const CutGrid& grid) {
  put_varint(out, grid.edges().size());
  for (const Shape& edges : grid.edges()) {
    put_varint(out, edges.size() - 1);
    for (std::size_t i = 1; i < edges.size(); ++i) {
      put_varint(out, static_cast<std::uint64_t>(edges[i] - edges[i - 1]));
    }
  }
}

CutGrid take_grid(WireReader& reader) {
  std::vector<Shape> dimensions(reader.varint(limits::kRank), Shape{0});
  for (Shape& edges : dimensions) {
    for (std::uint64_t left = reader.varint(limits::kCutBlocks); left > 0; --left) {
      const auto size = static_cast<std::int64_t>(reader.varint(limits::kTensorElements));
      if (size == 0) reader.reject("a block is empty");
      edges.push_back(edges.back() + size);
    }
  }
  CutGrid grid(std::move(dimensions));
  if (grid.count() < 2 || grid.count() > limits::kCutBlocks) {
    reader.reject("a tensor has too few or too many blocks");
  }
  return grid;
}

}  // namespace

Box CutSums::hull(const Schema& schema, std::size_t tensor, const Box& box) const {
  const CutGrid* grid = cuts->grid(tensor);
  return grid != nullptr ? grid->hull(box) : whole_box(schema.cells(tensor));
}

std::optional<Sum> CutSums::sum_of(std::size_t tensor, const Box& box) const {
  Sum total;
  if (volume(box.extent) == 0) return total;
  const CutGrid* grid = cuts->grid(tensor);
  if (grid == nullptr || grid->hull(box) != box) return std::nullopt;
  grid->for_each_piece(box, [&](std::size_t block, const Box&) {
    total += sums[cuts->first_block(tensor) + block];
  });
  return total;
}

std::optional<std::uint64_t> CutSums::partial_digest(const TensorMap& map,
                                                     std::size_t tensor) const {
  Sum total;
  for (const std::size_t shard : map.shards(tensor)) {
    const std::optional<Sum> sum = sum_of(tensor, map.source().shards()[shard].box);
    if (!sum) return std::nullopt;
    if (!map.is_replica(shard)) total += *sum;
  }
  return tensor_digest(total);
}

Buffer make_cuts_object(const CutSums& sums) {
  std::map<const CutGrid*, std::size_t> numbers = {{nullptr, 0}};
  Buffer grids;
  Buffer choices;
  for (std::size_t tensor = 0; tensor < sums.cuts->size(); ++tensor) {
    const auto [entry, is_new] = numbers.emplace(sums.cuts->grid(tensor), numbers.size());
    if (is_new) put_grid(grids, *entry->first);
    put_varint(choices, entry->second);
  }
  Buffer body;
  put_varint(body, numbers.size() - 1);
  put_bytes(body, grids);
  put_bytes(body, choices);
  Buffer object = make_frame(FrameKind::kCuts, body);
  body.clear();
  for (const Sum& sum : sums.sums) put_fixed(body, sum);
  put_frame(object, FrameKind::kBlockSums, body);
  return object;
}

CutSums parse_cuts_object(Bytes object, const Schema& schema, const TensorDigests& digests,
                          std::string_view what) {
  WireReader layout(take_frame(object, FrameKind::kCuts, what).body, what);
  WireReader sums(only_frame(object, FrameKind::kBlockSums, what).body, what);
  std::vector<CutGrid> grids;
  for (std::uint64_t left = layout.count(4); left > 0; --left) grids.push_back(take_grid(layout));

  auto cuts = std::make_shared<Cuts>();
  CutSums parsed{cuts};
  for (std::size_t tensor = 0; tensor < schema.size(); ++tensor) {
    const std::uint64_t number = layout.varint(grids.size());
    if (number == 0) {
      cuts->add_uncut();
      continue;
    }
    const CutGrid& grid = grids[number - 1];
    const auto last = [](const Shape& edges) { return edges.back(); };
    if (!std::ranges::equal(grid.edges(), schema.cells(tensor), {}, last)) {
      layout.reject("a tensor's cuts do not go with its shape");
    }
    cuts->add(grid);
    Sum total;
    for (std::uint64_t left = grid.count(); left > 0; --left) {
      total += parsed.sums.emplace_back(sums.fixed<Sum>());
    }
    if (tensor_digest(total) != digests[tensor]) sums.reject("its sums are another version's");
  }
  layout.expect_end();
  sums.expect_end();
  return parsed;
}

}  // namespace sparsesync
