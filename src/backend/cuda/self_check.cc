#include "backend/cuda/self_check.h"

#include <algorithm>

#include "backend/cuda/codec.h"
#include "backend/cuda/transfers.h"
#include "backend/host/reading.h"
#include "codec/chunk.h"
#include "format/digest.h"
#include "kernels/bit_codes.h"

namespace sparsesync::cuda {
namespace {

// The right half of some rows, so that it is strided, and does not end with a whole sheet.
const Shape kTensorShape = {40, 1008};
const Box kChunk = {{3, 504}, {33, 504}};

// Exponents cluster as weights' do. About one cell in 16 moves, mostly to a neighbouring value.
struct Sample {
  Sample(DType stored, DType sent) {
    const CellFormat format = cell_format(stored);
    const int lowest_sent_bit = 8 * static_cast<int>(format.bytes - cell_bytes(sent));
    for (std::uint64_t i = 0; i < volume(kTensorShape); ++i) {
      const std::uint64_t random = kernels::splitmix64(i);
      const std::uint64_t exponent = format.exponent_mask / 2 - std::countr_zero(random | 64);
      const std::uint64_t cell = (random >> 8 & 1) << (8 * format.bytes - 1) |
                                 exponent << format.exponent_shift |
                                 low_bits(random >> 16, format.exponent_shift);
      const std::uint64_t step = random >> 60 != 0 ? 0 : random >> 57 != 0 ? 1 : random >> 50 & 7;
      const std::uint64_t moved =
          cell + ((random & 512) != 0 ? step : 0 - step) * (1U << lowest_sent_bit);
      for (std::size_t byte = 0; byte < format.bytes; ++byte) {
        before.push_back(static_cast<std::uint8_t>(cell >> 8 * byte));
        after.push_back(static_cast<std::uint8_t>(moved >> 8 * byte));
      }
    }
  }

  Buffer before;
  Buffer after;
};

Buffer chunk_on_host(const Buffer& tensor, DType stored, DType sent) {
  const StridedBox where(kChunk, whole_box(kTensorShape), cell_bytes(stored));
  Buffer cells(where.bytes());
  where.gather(tensor.data(), cells.data());
  Buffer scratch;
  const Bytes cast = cast_to(sent, stored, cells, scratch);
  return {cast.begin(), cast.end()};
}

View chunk_on_device(Queue& queue, const Buffer& tensor, DType stored, DType sent) {
  const TensorView view{pointer_to(queue.upload<std::uint8_t>(tensor)), stored, kTensorShape,
                        row_major_strides(kTensorShape, cell_bytes(stored))};
  const ShardInfo shard{.dtype = sent, .box = whole_box(kTensorShape)};
  return Strided({.view = &view}, shard).view(Region(kChunk));
}

void check_chunk(Device& device, DType stored, DType sent, Profile profile) {
  const auto require = [&](bool is_same, const char* what) {
    if (is_same) return;
    fail<UnsupportedError>("in a self-check on {} weights, its {} was not the host's",
                           dtype_name(stored), what);
  };
  const Sample sample(stored, sent);
  const Buffer old_cells = chunk_on_host(sample.before, stored, sent);
  const Buffer new_cells = chunk_on_host(sample.after, stored, sent);
  const Buffer payload = encode_cells(sent, profile, old_cells, new_cells);
  const BoxSums sums({"", sent, kTensorShape}, kChunk);
  const Sum old_sum = sums.of_cells(old_cells);
  const Sum new_sum = sums.of_cells(new_cells);

  Queue queue(device);
  const View after = chunk_on_device(queue, sample.after, stored, sent);
  const View live = packed_like(after, queue.upload<std::uint8_t>(old_cells));
  const View numbers = Strided::numbering(kTensorShape).view(Region(kChunk));
  require(std::ranges::equal(download_cells(queue, {&after, 1})[0], new_cells), "copy");
  Comparison comparison(queue);
  comparison.add(live, after, numbers);
  comparison.start();
  comparison.finish({}, [&](const Slice& slice) {
    const Difference& found = slice.chunks[0];
    require(found.before_sum == old_sum && found.after_sum == new_sum, "digest");
    require(found.changes.positions != 0, "comparison");
    const ListedChunk listed{&found, scan_format(sent, profile)};
    require(std::ranges::equal(encode_sparse(queue, {&listed, 1})[0], payload), "delta");
  });

  const CodedCells coded{live, numbers, cell_format(sent), payload};
  const DecodedChanges decoded = decode_sparse(queue, {&coded, 1});
  require(decoded.chunks[0].decodes && old_sum + decoded.chunks[0].gain == new_sum, "decoding");
  const WriteTask task{live, decoded.chunks[0].changes};
  for (const WriteMode mode : {WriteMode::kForward, WriteMode::kBackward}) {
    require(write_changes(queue, {&task, 1}, mode) == 0 &&
                std::ranges::equal(download_cells(queue, {&live, 1})[0],
                                   mode == WriteMode::kForward ? new_cells : old_cells),
            "patch");
  }
}

}  // namespace

void check_against_host(Device& device) {
  check_chunk(device, DType::kBF16, DType::kBF16, Profile::kSmallest);
  check_chunk(device, DType::kF32, DType::kBF16, Profile::kSliceable);
  check_chunk(device, DType::kF32, DType::kF32, Profile::kSmallest);
  check_chunk(device, DType::kF16, DType::kF16, Profile::kSmallest);
  check_chunk(device, DType::kF8E4M3, DType::kF8E4M3, Profile::kSmallest);
}

}  // namespace sparsesync::cuda
