#include "tensor/aliasing.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "tensor/dtype.h"

namespace sparsesync {
namespace {

// A view's memory, as rows that start `pitch` bytes apart.
struct Footprint {
  std::size_t shard = 0;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t pitch = 0;
  std::int64_t row_bytes = 0;
  bool repeats_cells = false;
};

Footprint footprint_of(std::size_t shard, const TensorView& view) {
  Footprint footprint{shard, reinterpret_cast<std::intptr_t>(view.data)};
  std::vector<std::pair<std::int64_t, std::int64_t>> dimensions;
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] == 1) continue;
    footprint.begin += std::min<std::int64_t>(view.byte_strides[d], 0) * (view.shape[d] - 1);
    dimensions.emplace_back(std::abs(view.byte_strides[d]), view.shape[d]);
  }
  std::sort(dimensions.begin(), dimensions.end());
  auto span = static_cast<std::int64_t>(cell_bytes(view.dtype));
  for (const auto& [stride, size] : dimensions) {
    footprint.repeats_cells = footprint.repeats_cells || stride < span;
    footprint.pitch = stride;
    footprint.row_bytes = span;
    span += stride * (size - 1);
  }
  footprint.end = footprint.begin + span;
  return footprint;
}

// Column slices of one fused matrix interleave without touching. `a` starts first.
bool interleave(const Footprint& a, const Footprint& b) {
  if (a.pitch != b.pitch || a.pitch == 0) return false;
  const std::int64_t shift = (b.begin - a.begin) % a.pitch;
  return shift >= a.row_bytes && shift + b.row_bytes <= a.pitch;
}

bool same_view(const TensorView& a, const TensorView& b) {
  return std::tie(a.data, a.dtype, a.shape, a.byte_strides) ==
         std::tie(b.data, b.dtype, b.shape, b.byte_strides);
}

}  // namespace

void find_shared_memory(std::span<const TensorView> views, std::span<ShardInfo> shards) {
  std::vector<Footprint> footprints;
  std::unordered_map<std::string_view, std::size_t> shards_named;
  for (std::size_t i = 0; i < views.size(); ++i) {
    ++shards_named[shards[i].name];
    if (volume(views[i].shape) == 0) continue;
    footprints.push_back(footprint_of(i, views[i]));
    if (footprints.back().repeats_cells) shards[i].writable = false;
  }
  std::sort(footprints.begin(), footprints.end(), [](const Footprint& a, const Footprint& b) {
    return std::tie(a.begin, a.shard) < std::tie(b.begin, b.shard);
  });
  const auto is_alone = [&](const ShardInfo& shard) { return shards_named[shard.name] == 1; };
  for (auto a = footprints.begin(); a != footprints.end(); ++a) {
    ShardInfo& first = shards[a->shard];
    if (first.tied_to) {
      first.overlaps = shards[*first.tied_to].overlaps;
      continue;
    }
    for (auto b = a + 1; b != footprints.end() && b->begin < a->end; ++b) {
      ShardInfo& second = shards[b->shard];
      if (same_view(views[a->shard], views[b->shard]) && first.shape == second.shape &&
          first.box == second.box && is_alone(first) && is_alone(second)) {
        second.tied_to = a->shard;
      } else if (!interleave(*a, *b)) {
        first.overlaps = second.overlaps = true;
      }
    }
  }
}

}  // namespace sparsesync
