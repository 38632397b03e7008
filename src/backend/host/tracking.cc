#include "backend/host/host_backend.h"
#include "backend/host/reading.h"
#include "base/fail.h"
#include "base/thread_scratch.h"
#include "tensor/patch.h"

namespace sparsesync {
namespace {

// What the log is to hold for a chunk that goes from `before` to `after`.
std::optional<ChunkPatch> entry_for(const ChangeLog& log, const Chunk& chunk, Bytes before,
                                    Bytes after) {
  thread_local auto& first = make_thread_scratch<Buffer>();
  thread_local auto& scan = make_thread_scratch<ChangeScan>();
  scan.run(cell_format(log.scope()->schema[chunk.tensor].dtype), log.undo(chunk, before, first),
           after);
  if (scan.changes().count == 0) return std::nullopt;
  BlockPatch entry = make_patch(scan, after);
  entry.box = chunk.box;
  entry.new_bits = Buffer();
  return entry;
}

struct CastChunk {
  std::vector<BlockPatch> patches;
  std::vector<std::pair<Chunk, std::optional<ChunkPatch>>> entries;
};

CastChunk cast_chunk(const CastJob& job, const Part& part, const Chunk& chunk) {
  thread_local auto& scratch = make_thread_scratch<std::array<Buffer, 4>>();
  thread_local auto& scan = make_thread_scratch<ChangeScan>();
  const DType dtype = job.schema[chunk.tensor].dtype;
  const Bytes before = job.working.read(part.shard, chunk.box, scratch[0]);
  const Bytes after = read_as(job.master, part.partner, chunk.box, dtype, scratch[1]);
  scan.run(cell_format(dtype), before, after);
  CastChunk result;
  if (scan.changes().count == 0) return result;
  BlockPatch& patch = result.patches.emplace_back(make_patch(scan, after));
  patch.shard = part.shard;
  patch.box = chunk.box;
  for (auto [at, end] = job.noted_as.equal_range(job.memory_of(part.shard)); at != end; ++at) {
    const Chunk noted{.tensor = at->second, .tile = chunk.tile, .box = chunk.box};
    const DType sent = job.log.scope()->schema[noted.tensor].dtype;
    result.entries.emplace_back(noted,
                                entry_for(job.log, noted, cast_to(sent, dtype, before, scratch[2]),
                                          cast_to(sent, dtype, after, scratch[3])));
  }
  return result;
}

}  // namespace

void HostBackend::note(const NoteJob& job, Parts parts, CallContext& context) {
  const Schema& schema = job.log.scope()->schema;
  map_chunks(
      schema, parts, context, {"comparing the weights", window_cells_of(job.after)},
      [&](const Chunk& chunk) {
        thread_local auto& scratch = make_thread_scratch<std::array<Buffer, 2>>();
        const Part& part = parts[chunk.part];
        return entry_for(
            job.log, chunk, job.before.read(part.partner, chunk.box, scratch[0]),
            read_as(job.after, part.shard, chunk.box, schema[chunk.tensor].dtype, scratch[1]));
      },
      [&](const Chunk& chunk, std::optional<ChunkPatch>& entry) {
        job.log.keep(chunk, std::move(entry));
      });
}

// Only the cells that change are written.
void HostBackend::cast(const CastJob& job, Parts parts, CallContext& context) {
  PatchWriter writer(job.working);
  map_chunks(
      job.schema, parts, context,
      {"casting the weights", std::min(window_cells_of(job.master), window_cells_of(job.working))},
      [&](const Chunk& chunk) { return cast_chunk(job, parts[chunk.part], chunk); },
      [&](const Chunk&, CastChunk& result) {
        for (auto& [chunk, entry] : result.entries) job.log.keep(chunk, std::move(entry));
        writer.add(std::move(result.patches));
      });
  if (writer.finish() == 0) return;
  fail<MismatchError>("something else wrote to the working weights during the cast. Cast again.");
}

}  // namespace sparsesync
