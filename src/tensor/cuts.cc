#include "tensor/cuts.h"

#include <algorithm>

#include "base/bounds.h"
#include "tensor/dtype.h"

namespace sparsesync {
namespace {

// The last edge that is not past the offset.
std::size_t edge_before(const Shape& edges, std::int64_t offset) {
  return static_cast<std::size_t>(std::ranges::upper_bound(edges, offset) - edges.begin()) - 1;
}

}  // namespace

std::uint64_t CutGrid::count() const {
  std::uint64_t blocks = 1;
  for (const Shape& edges : edges_) {
    blocks = std::min(blocks * (edges.size() - 1), limits::kCutBlocks + 1);
  }
  return blocks;
}

Box CutGrid::hull(const Box& box) const {
  Box around = box;
  for (std::size_t d = 0; d < edges_.size(); ++d) {
    around.offset[d] = edges_[d][edge_before(edges_[d], box.offset[d])];
    around.extent[d] =
        *std::ranges::lower_bound(edges_[d], box.offset[d] + box.extent[d]) - around.offset[d];
  }
  return around;
}

void CutGrid::for_each_piece(const Box& box,
                             const std::function<void(std::size_t, Box)>& visit) const {
  Box piece = box;
  for (bool more = volume(box.extent) != 0; more;) {
    std::size_t block = 0;
    for (std::size_t d = 0; d < edges_.size(); ++d) {
      const std::size_t edge = edge_before(edges_[d], piece.offset[d]);
      block = block * (edges_[d].size() - 1) + edge;
      piece.extent[d] =
          std::min(edges_[d][edge + 1], box.offset[d] + box.extent[d]) - piece.offset[d];
    }
    visit(block, piece);
    more = false;
    for (std::size_t d = edges_.size(); d-- > 0 && !more;) {
      piece.offset[d] += piece.extent[d];
      more = piece.offset[d] < box.offset[d] + box.extent[d];
      if (!more) piece.offset[d] = box.offset[d];
    }
  }
}

double CutGrid::place_of(const Box& piece) const {
  const auto is_cut = [](const Shape& edges) { return edges.size() > 2; };
  const auto d = static_cast<std::size_t>(std::ranges::find_if(edges_, is_cut) - edges_.begin());
  if (d == edges_.size()) return 0;
  return static_cast<double>(edges_[d][edge_before(edges_[d], piece.offset[d])]) /
         static_cast<double>(edges_[d].back());
}

void Cuts::add(const CutGrid& grid) {
  if (grid.count() <= 1) return add_uncut();
  std::shared_ptr<const CutGrid>& shared = distinct_[grid.edges()];
  if (!shared) shared = std::make_shared<const CutGrid>(grid);
  grids_.push_back(shared);
  first_blocks_.push_back(block_count() + grid.count());
}

void Cuts::add_uncut() {
  grids_.emplace_back();
  first_blocks_.push_back(block_count());
}

std::vector<Part> cut_parts(std::vector<Part> parts, const Cuts* cuts) {
  if (cuts == nullptr) return parts;
  std::vector<Part> pieces;
  for (Part& part : parts) {
    const CutGrid* grid = cuts->grid(part.tensor);
    if (grid == nullptr) {
      pieces.push_back(std::move(part));
      continue;
    }
    grid->for_each_piece(part.box, [&](std::size_t, Box piece) {
      pieces.push_back({part.tensor, std::move(piece), part.shard, part.is_replica, part.partner});
    });
  }
  return pieces;
}

}  // namespace sparsesync
