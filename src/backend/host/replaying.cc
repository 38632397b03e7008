#include "backend/host/host_backend.h"
#include "backend/host/tile_patch.h"
#include "tensor/patch.h"

namespace sparsesync {

std::vector<ReplayedPart> HostBackend::replay(const ReplayJob& job, Parts parts,
                                              CallContext& context) {
  std::vector<ReplayedPart> results(parts.size());
  std::optional<PatchWriter> writer;
  if (job.target != nullptr) writer.emplace(*job.target);
  map_chunks(
      job.live.schema(), parts, context, {job.doing, window_cells_of(job.live.source())},
      [&](const Chunk& chunk) {
        std::optional<TilePatch> tile;
        if (job.decoded != nullptr) tile = job.decoded->take(job.chain, job.live, chunk);
        if (!tile) tile = make_tile_patch(job.chain, job.live, chunk);
        if (writer) writer->add(std::exchange(tile->patches, {}));
        return std::move(*tile);
      },
      [&](const Chunk& chunk, TilePatch& tile) {
        ReplayedPart& result = results[chunk.part];
        result.live_sum += tile.live_sum;
        result.new_sum += tile.new_sum;
        if (!tile.decodes) result.is_sound = false;
        for (BlockPatch& patch : tile.patches) job.patch->add(std::move(patch));
      });
  if (writer && writer->finish() != 0) {
    for (ReplayedPart& result : results) result.is_sound = false;
  }
  return results;
}

}  // namespace sparsesync
