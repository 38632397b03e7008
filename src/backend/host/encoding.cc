#include "backend/host/host_backend.h"
#include "base/thread_scratch.h"
#include "codec/chunk.h"
#include "kernels/cast.h"

namespace sparsesync {
namespace {

struct CodedChunk : EncodedPart {
  Buffer payload;
};

struct EncodeScratch {
  Buffer given;
  Buffer cast;
  Buffer old;
  ChangeScan scan;
};

// The strips are scanned and summed in step.
CachePrefetch prefetch_of(const ChangeScan& scan, Bytes given) {
  const bool is_classed = scan.format().exponent_mask != 0;
  return {scan.old_cells(), given, ChangeScan::kPasses + 1, is_classed ? 1U : 0U};
}

// Casts, compares and sums each strip while it is in L1. Returns the chunk's new cells.
Bytes read_strips(DType from, DType to, Bytes given, const BoxSums& sums, bool compares,
                  CachePrefetch& ahead, EncodeScratch& scratch, Sum& sum) {
  const std::size_t width = cell_bytes(to);
  const std::size_t count = given.size() / cell_bytes(from);
  std::uint8_t* cast = from == to ? nullptr : room_for(scratch.cast, count * width);
  const Bytes cells = cast == nullptr ? given : Bytes(cast, count * width);
  for (std::size_t first = 0; first < count; first += ChangeScan::kStripCells) {
    const std::size_t strip = std::min(ChangeScan::kStripCells, count - first);
    if (cast != nullptr) {
      kernels::cast_cells(from, &given[first * cell_bytes(from)], strip, to, cast + first * width);
    }
    if (compares) scratch.scan.add_strip(&cells[first * width], ahead);
    if (sums.is_range()) sum += sums.of_strip(&cells[first * width], first, strip, ahead);
  }
  if (!sums.is_range()) sum = sums.of_cells(cells, ahead);
  return cells;
}

CodedChunk code_chunk(const EncodeJob& job, const Part& part, const Chunk& chunk) {
  thread_local auto& scratch = make_thread_scratch<EncodeScratch>();
  ChangeScan& scan = scratch.scan;
  const TensorSpec& tensor = job.schema[chunk.tensor];
  const bool is_relative = job.is_relative(part);
  if (is_relative) {
    scan.start(scan_format(tensor.dtype, job.profile),
               job.old->read(chunk.tensor, chunk.box, scratch.old));
  }
  const BoxSums sums(tensor, chunk.box);
  CodedChunk coded;
  const Bytes given = job.weights.read(part.shard, chunk.box, scratch.given);
  CachePrefetch ahead = is_relative ? prefetch_of(scan, given) : CachePrefetch(given);
  const Bytes cells = read_strips(job.weights.shards()[part.shard].dtype, tensor.dtype, given, sums,
                                  is_relative, ahead, scratch, coded.new_sum);
  if (part.is_replica) return coded;
  if (!is_relative) {
    coded.changed = volume(chunk.box.extent);
    if (job.is_coded(part)) coded.payload = encode_whole_chunk(tensor.dtype, cells);
    return coded;
  }
  const Changes& changes = scan.changes();
  coded.changed = changes.count;
  coded.old_sum =
      is_dense(scan) ? sums.of_cells(scan.old_cells()) : coded.new_sum - sums.of_changes(changes);
  if (changes.count == 0) return coded;
  if (job.is_coded(part)) coded.payload = encode_chunk(scan, cells, ahead);
  if (job.undo_log != nullptr) {
    BlockPatch patch = make_patch(scan, cells);
    patch.shard = job.old->shard_with(chunk.tensor, chunk.box).value();
    patch.box = chunk.box;
    job.undo_log->write(patch);
  }
  return coded;
}

}  // namespace

std::vector<EncodedPart> HostBackend::encode(const EncodeJob& job, Parts parts,
                                             CallContext& context) {
  std::vector<EncodedPart> results(parts.size());
  map_chunks(
      job.schema, parts, context, {"encoding the weights", window_cells_of(job.weights)},
      [&](const Chunk& chunk) { return code_chunk(job, parts[chunk.part], chunk); },
      [&](const Chunk& chunk, const CodedChunk& coded) {
        EncodedPart& result = results[chunk.part];
        result.old_sum += coded.old_sum;
        result.new_sum += coded.new_sum;
        result.changed += coded.changed;
        if (coded.payload.empty()) return;
        job.buckets.add(parts[chunk.part], chunk.tile, coded.payload, coded.changed);
      });
  return results;
}

}  // namespace sparsesync
