#include "ranks/kept_share.h"

#include "base/hash.h"
#include "base/thread_scratch.h"
#include "tensor/chunks.h"

namespace sparsesync {
namespace {

// Each cut adds chunks, and so bytes, to every delta.
constexpr std::uint64_t kFewestCells = 4 * kTileCells;

// Some rows for each of a run of ranks, which begins where the name says. It depends on no other
// tensor, so the ranks agree without a message.
Box share_of(const ShardInfo& shard, const Collective& group) {
  const auto rank = static_cast<std::uint64_t>(group.rank());
  const auto ranks = static_cast<std::uint64_t>(group.size());
  Box box = shard.box;
  const std::uint64_t cells = volume(box.extent);
  if (box.extent.empty() || cells == 0 || box.extent != cell_shape(shard.dtype, shard.shape))
    return box;
  const auto rows = static_cast<std::uint64_t>(box.extent[0]);
  const std::uint64_t ways =
      std::clamp<std::uint64_t>(cells / kFewestCells, 1, std::min(ranks, rows));
  const std::uint64_t first = hash64(bytes_of(checkpoint_name(shard.name))) % ranks;
  const std::uint64_t place = (rank + ranks - first) % ranks;
  const auto edge = [&](std::uint64_t way) { return static_cast<std::int64_t>(rows * way / ways); };
  box.offset[0] = place < ways ? edge(place) : 0;
  box.extent[0] = place < ways ? edge(place + 1) - edge(place) : 0;
  return box;
}

void drain(Source& weights) {
  try {
    while (weights.advance()) {
    }
  } catch (const std::exception&) {
    return;  // The failure that led here is the one to report.
  }
}

}  // namespace

KeptShare::KeptShare(Source& weights, std::optional<fs::path> folder, GroupCall& call)
    : facts_(facts_of(weights)), copy_({.folder = std::move(folder), .coverage = Coverage::kPart}) {
  try {
    do {
      keep_batch(weights, call);
    } while (weights.advance());
  } catch (const std::exception&) {
    drain(weights);
    throw;
  }
}

void KeptShare::keep_batch(const Source& weights, GroupCall& call) {
  const Schema schema = Schema::of(weights.shards());
  const std::size_t first = shards_.size();
  std::vector<Part> parts;
  for (const ShardInfo& shard : weights.shards()) {
    const std::size_t tensor = schema.find(checkpoint_name(shard.name)).value();
    Part part{tensor, share_of(shard, call.ranks), shards_.size() - first};
    shards_.push_back({shard.name, shard.dtype, shard.shape, part.box});
    const bool is_empty = volume(part.box.extent) == 0;
    slots_.push_back(is_empty ? 0 : copy_.admit(schema[tensor], part.box, nullptr));
    if (!is_empty) parts.push_back(std::move(part));
  }
  const auto copy = [&](const Chunk& chunk) {
    thread_local auto& scratch = make_thread_scratch<Buffer>();
    const std::size_t shard = parts[chunk.part].shard;
    copy_.overwrite(slots_[first + shard], chunk.box, weights.read(shard, chunk.box, scratch));
    return 0;
  };
  map_chunks(schema, parts, call, {"copying", window_cells_of(weights)}, copy, [](auto&, int) {});
}

}  // namespace sparsesync
