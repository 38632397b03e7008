#include "delta/change_log.h"

#include "codec/changes.h"
#include "tensor/patch.h"

namespace sparsesync {

std::vector<Part> ChangeLog::Scope::parts_of(const std::vector<ShardInfo>& shards) const {
  Differences ignored;
  const auto tensors = match_shards(shards, schema, casting, ignored);
  std::map<std::tuple<std::size_t, Shape, Shape>, Part> found;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    if (!tensors[shard]) continue;
    const Box& box = shards[shard].box;
    const std::tuple block(*tensors[shard], box.offset, box.extent);
    if (blocks.contains(block)) found.emplace(block, Part{*tensors[shard], box, shard});
  }
  std::vector<Part> parts;
  parts.reserve(found.size());
  for (auto& entry : found) parts.push_back(std::move(entry.second));
  return parts;
}

void ChangeLog::follow(const Edition* edition, Casting casting) {
  pages_.clear();
  scope_.reset();
  if (edition == nullptr) return;
  Scope scope{edition->schema(), casting};
  for (const ShardInfo& shard : edition->layout().source().shards()) {
    scope.blocks.emplace(scope.schema.find(shard.name).value(), shard.box.offset, shard.box.extent);
  }
  scope_ = std::make_shared<const Scope>(std::move(scope));
}

std::optional<BlockPatch> ChangeLog::compare(const Chunk& chunk, Bytes before, Bytes after) const {
  thread_local Buffer first;
  thread_local ChangeScan scan;
  scan.run(cell_format(scope_->schema[chunk.tensor].dtype), undo(chunk, before, first), after);
  if (scan.changes().count == 0) return std::nullopt;
  BlockPatch entry = make_patch(scan, after);
  entry.box = chunk.box;
  entry.new_bits = Buffer();
  return entry;
}

void ChangeLog::keep(const Chunk& chunk, std::optional<BlockPatch> entry) {
  const auto page = pages_.try_emplace({chunk.tensor, chunk.tile}).first;
  std::erase_if(page->second, [&](const BlockPatch& earlier) { return earlier.box == chunk.box; });
  if (entry) page->second.push_back(std::move(*entry));
  if (page->second.empty()) pages_.erase(page);
}

Bytes ChangeLog::undo(const Chunk& chunk, Bytes live, Buffer& scratch) const {
  const auto page = pages_.find({chunk.tensor, chunk.tile});
  if (page == pages_.end()) return live;
  std::uint8_t* cells = room_for(scratch, live.size());
  if (cells != live.data()) std::memcpy(cells, live.data(), live.size());
  for (auto entry = page->second.rbegin(); entry != page->second.rend(); ++entry) {
    if (entry->box != chunk.box) continue;
    const std::uint8_t* old_bits = entry->old_bits.data();
    if (entry->positions.empty()) std::memcpy(cells, old_bits, live.size());
    scatter_cells(entry->positions, old_bits, cell_bytes(scope_->schema[chunk.tensor].dtype),
                  cells);
  }
  return {cells, live.size()};
}

void ChangeLog::give_back(Pages older) {
  for (auto& [place, newer] : pages_) {
    std::move(newer.begin(), newer.end(), std::back_inserter(older[place]));
  }
  pages_ = std::move(older);
}

std::uint64_t ChangeLog::bytes() const {
  std::uint64_t total = 0;
  for (const auto& page : pages_) {
    total += sizeof(page);
    for (const BlockPatch& entry : page.second) total += memory_bytes(entry);
  }
  return total;
}

Undone::Undone(const Edition& live, const ChangeLog& log)
    : live_(live.layout().source()), log_(log) {
  for (const ShardInfo& shard : shards())
    tensors_.push_back(live.schema().find(shard.name).value());
}

Bytes Undone::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  const TileGrid grid(log_.scope()->schema.cells(tensors_[shard]));
  return log_.undo({.tensor = tensors_[shard], .tile = grid.tile_at(box.offset), .box = box},
                   live_.read(shard, box, scratch), scratch);
}

}  // namespace sparsesync
