#include <algorithm>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/inputs.h"
#include "base/raw.h"

namespace sparsesync::cuda {

void CudaBackend::find_peaks(const PeakJob& job, Parts parts, CallContext& context) {
  // About a wave's worth, so that no launch holds up the trainer's kernels for long.
  constexpr std::uint64_t kLaunchCells = 2048 * kTileCells;
  Queue queue(device_);
  std::vector<PeakTask> tasks;
  std::uint64_t queued_cells = 0;
  const auto launch = [&] {
    context.deadline.check("finding the scales");
    queue.run<PeakTask>(Kernel::kPeaks, std::exchange(tasks, {}));
    queued_cells = 0;
  };
  for (const Part& part : parts) {
    if (volume(part.box.extent) == 0) continue;
    const Operand weights(device_, job.source, part.shard, DType::kBF16);
    queue.follow(weights.residence.value().stream);
    const Quantizing& how = job.how[part.partner];
    const Box& all = job.peaks.shards()[part.partner].box;
    // A band of whole blocks, enough for each thread, and at least about a tile's cells.
    const std::int64_t band = std::max(divide_up<std::int64_t>(kBlockThreads, all.extent[1]),
                                       kTileCells / (how.block[0] * part.box.extent[1]));
    for (std::int64_t row = 0; row < all.extent[0]; row += band) {
      const Box blocks{{all.offset[0] + row, all.offset[1]}, {band, all.extent[1]}};
      const Box cells = intersect(part.box, {{blocks.offset[0] * how.block[0], part.box.offset[1]},
                                             {band * how.block[0], part.box.extent[1]}})
                            .value();
      tasks.push_back({weights.cells.value().view(Region(cells)), how.locate(cells, blocks),
                       address_of(job.peaks.view(part.partner).data) + 2 * row * all.extent[1]});
      queued_cells += volume(cells.extent);
      if (queued_cells >= kLaunchCells) launch();
    }
  }
  launch();
  queue.wait();
}

}  // namespace sparsesync::cuda
