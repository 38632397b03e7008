#include "analyze/trial.h"

#include <ctime>

#include "base/thread_scratch.h"
#include "codec/changes.h"
#include "codec/chunk.h"
#include "format/digest.h"

namespace sparsesync {
namespace {

// Unlike the wall clock, it leaves out the waits for a core.
Seconds thread_time() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

Buffer scan_and_encode(DType dtype, Bytes old_cells, Bytes new_cells, ChangeScan& scan) {
  scan.run(scan_format(dtype, Profile::kSmallest), old_cells, new_cells);
  CachePrefetch ahead(old_cells);
  return scan.changes().count == 0 ? Buffer() : encode_chunk(scan, new_cells, ahead);
}

std::span<const std::uint32_t> changed_positions(const ChangeScan& scan, Bytes new_cells) {
  if (!scan.has_nearly_all_changed()) return scan.changes().positions();
  thread_local auto& scratch = make_thread_scratch<std::vector<std::uint32_t>>();
  std::uint32_t* positions = room_for(scratch, scan.cells());
  std::size_t count = 0;
  with_cell_type(scan.format().bytes, [&]<typename Cell>(Cell) {
    const std::uint8_t* old_cells = scan.old_cells().data();
    for (std::size_t i = 0, cells = scan.cells(); i < cells; ++i) {
      positions[count] = static_cast<std::uint32_t>(i);
      count += load<Cell>(old_cells, i) != load<Cell>(new_cells.data(), i) ? 1 : 0;
    }
  });
  return {positions, count};
}

}  // namespace

Trial try_codec(const TensorSpec& tensor, const Box& tile, Bytes old_cells, Bytes new_cells) {
  thread_local auto& scan = make_thread_scratch<ChangeScan>();
  thread_local auto& decoded = make_thread_scratch<DecodedChunk>();
  const BoxSums sums(tensor, tile);
  Trial trial;
  const Seconds start = thread_time();
  trial.payload = scan_and_encode(tensor.dtype, old_cells, new_cells, scan);
  (void)sums.of_cells(new_cells);
  const Seconds encoded = thread_time();
  CachePrefetch ahead(old_cells);
  if (!trial.payload.empty()) decode_chunk(tensor.dtype, trial.payload, old_cells, ahead, decoded);
  (void)sums.of_cells(old_cells);
  trial.encoding = encoded - start;
  trial.decoding = thread_time() - encoded;
  trial.positions = changed_positions(scan, new_cells);
  return trial;
}

PrecisionTallies try_precisions(Bytes old_f32_cells, Bytes new_f32_cells) {
  thread_local auto& scan = make_thread_scratch<ChangeScan>();
  thread_local auto& old_scratch = make_thread_scratch<Buffer>();
  thread_local auto& new_scratch = make_thread_scratch<Buffer>();
  PrecisionTallies tallies;
  for (std::size_t i = 0; i < kPrecisions.size(); ++i) {
    const Bytes old_cells = round_to(kPrecisions[i], old_f32_cells, old_scratch);
    const Bytes new_cells = round_to(kPrecisions[i], new_f32_cells, new_scratch);
    tallies[i].bytes = scan_and_encode(kPrecisions[i], old_cells, new_cells, scan).size();
    tallies[i].changed = scan.changes().count;
  }
  return tallies;
}

}  // namespace sparsesync
