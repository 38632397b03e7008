#include "backend/change_log.h"

#include "codec/changes.h"

namespace sparsesync {

std::vector<Part> ChangeLog::Scope::parts_of(const std::vector<ShardInfo>& shards) const {
  std::vector<Part> parts =
      match_shards(shards, {.schema = &schema, .casting = casting, .coverage = Coverage::kPart})
          .parts;
  std::erase_if(parts, [&](const Part& part) {
    return part.is_replica || !blocks.contains({part.tensor, part.box.offset, part.box.extent});
  });
  return parts;
}

void ChangeLog::follow(const TensorMap* published, Casting casting,
                       std::shared_ptr<const Cuts> cuts) {
  pages_.clear();
  scope_.reset();
  if (published == nullptr) return;
  Scope scope{published->schema(), casting, std::move(cuts)};
  for (const ShardInfo& shard : published->source().shards()) {
    scope.blocks.emplace(scope.schema.find(shard.name).value(), shard.box.offset, shard.box.extent);
  }
  scope_ = std::make_shared<const Scope>(std::move(scope));
}

std::span<const ChunkPatch> ChangeLog::entries(std::size_t tensor, std::uint64_t tile) const {
  const auto page = pages_.find({tensor, tile});
  return page != pages_.end() ? std::span(page->second) : std::span<const ChunkPatch>();
}

void ChangeLog::keep(const Chunk& chunk, std::optional<ChunkPatch> entry) {
  const auto page = pages_.try_emplace({chunk.tensor, chunk.tile}).first;
  std::erase_if(page->second,
                [&](const ChunkPatch& earlier) { return has_box(earlier, chunk.box); });
  if (entry) page->second.push_back(std::move(*entry));
  if (page->second.empty()) pages_.erase(page);
}

Bytes ChangeLog::undo(const Chunk& chunk, Bytes live, Buffer& scratch) const {
  const auto page = pages_.find({chunk.tensor, chunk.tile});
  if (page == pages_.end()) return live;
  std::uint8_t* cells = room_for(scratch, live.size());
  if (cells != live.data()) std::memcpy(cells, live.data(), live.size());
  for (auto entry = page->second.rbegin(); entry != page->second.rend(); ++entry) {
    if (!has_box(*entry, chunk.box)) continue;
    const auto* on_device = std::get_if<cuda::DevicePatch>(&*entry);
    const BlockPatch downloaded = on_device != nullptr ? download_patch(*on_device) : BlockPatch();
    const BlockPatch& patch = on_device != nullptr ? downloaded : std::get<BlockPatch>(*entry);
    if (patch.positions.empty()) std::memcpy(cells, patch.old_bits.data(), live.size());
    scatter_cells(patch.positions, patch.old_bits.data(),
                  cell_bytes(scope_->schema[chunk.tensor].dtype), cells);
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
    for (const ChunkPatch& entry : page.second) total += memory_bytes(entry);
  }
  return total;
}

}  // namespace sparsesync
