#include "backend/host/reading.h"

#include "backend/host/host_backend.h"
#include "base/lent_buffer.h"
#include "base/thread_scratch.h"
#include "kernels/cast.h"

namespace sparsesync {

Bytes cast_to(DType to, DType from, Bytes cells, Buffer& scratch) {
  if (to == from) return cells;
  const std::size_t count = cells.size() / cell_bytes(from);
  std::uint8_t* out = room_for(scratch, count * cell_bytes(to));
  if (to == DType::kF32) {
    kernels::widen_cells(from, cells.data(), count, out);
  } else {
    kernels::cast_cells(from, cells.data(), count, to, out);
  }
  return {scratch.data(), count * cell_bytes(to)};
}

Bytes read_as(const Source& source, std::size_t shard, const Box& box, DType dtype,
              Buffer& scratch) {
  const DType given = source.shards()[shard].dtype;
  if (given == dtype) return source.read(shard, box, scratch);
  const LentBuffer uncast;
  return cast_to(dtype, given, source.read(shard, box, *uncast), scratch);
}

std::vector<Sum> HostBackend::read(const ReadJob& job, Parts parts, CallContext& context) {
  std::vector<Sum> sums(parts.size());
  map_chunks(
      job.schema, parts, context, {job.doing, window_cells_of(job.source)},
      [&](const Chunk& chunk) {
        const Part& part = parts[chunk.part];
        const TensorSpec& tensor = job.schema[chunk.tensor];
        thread_local auto& scratch = make_thread_scratch<Buffer>();
        const Bytes cells = read_as(job.source, part.shard, chunk.box, tensor.dtype, scratch);
        if (job.sink != nullptr && !part.is_replica) {
          job.sink->overwrite(part.partner, chunk.box, cells);
        }
        return job.wants_sums ? BoxSums(tensor, chunk.box).of_cells(cells) : Sum();
      },
      [&](const Chunk& chunk, const Sum& sum) { sums[chunk.part] += sum; });
  return sums;
}

}  // namespace sparsesync
