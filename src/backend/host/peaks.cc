#include <algorithm>

#include "backend/host/host_backend.h"
#include "backend/host/reading.h"
#include "base/thread_scratch.h"
#include "kernels/quantize.h"

namespace sparsesync {

void HostBackend::find_peaks(const PeakJob& job, Parts parts, CallContext& context) {
  map_chunks(
      job.schema, parts, context, {"finding the scales", window_cells_of(job.source)},
      [&](const Chunk& chunk) {
        const Part& part = parts[chunk.part];
        const Quantizing& how = job.how[part.partner];
        const Box blocks = how.touched_by(chunk.box);
        thread_local auto& scratch = make_thread_scratch<Buffer>();
        std::vector<std::uint16_t> peaks(volume(blocks.extent));
        kernels::raise_peaks(
            read_as(job.source, part.shard, chunk.box, DType::kBF16, scratch).data(),
            how.locate(chunk.box, blocks), peaks.data());
        return peaks;
      },
      // A block may have cells in several chunks.
      [&](const Chunk& chunk, const std::vector<std::uint16_t>& found) {
        const std::size_t slot = parts[chunk.part].partner;
        auto* peaks = static_cast<std::uint16_t*>(job.peaks.view(slot).data);
        StridedBox(job.how[slot].touched_by(chunk.box), job.peaks.shards()[slot].box, 1)
            .for_each_run([&](std::int64_t at, std::size_t first, std::size_t count) {
              std::transform(&found[first], &found[first] + count, peaks + at, peaks + at,
                             std::ranges::max);
            });
      });
}

}  // namespace sparsesync
