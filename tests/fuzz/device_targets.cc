#include "fuzz/device_targets.h"

#include <algorithm>
#include <map>

#include "backend/cuda/codec.h"
#include "backend/cuda/open_device.h"
#include "backend/cuda/transfers.h"
#include "codec/chunk.h"
#include "format/digest.h"
#include "kernels/bits.h"
#include "support/placed.h"

namespace sparsesync::test {
namespace {

constexpr std::array kDeviceDTypes = {DType::kBF16, DType::kF32, DType::kF8E4M3, DType::kF16,
                                      DType::kI16};

// The largest size stands for a whole tile.
Buffer device_cells_for(DType dtype, std::uint8_t size) {
  static std::map<DType, Buffer> tiles;
  if (!tiles.contains(dtype)) {
    Random random(3);
    tiles[dtype] = Model().add("w", dtype, {kTileCells}, random)["w"].bytes;
  }
  const std::size_t cells = size == UINT8_MAX ? kTileCells : 1 + 9 * size;
  return {tiles[dtype].data(), tiles[dtype].data() + cells * cell_bytes(dtype)};
}

std::optional<Buffer> decode_on_host(DType dtype, Bytes payload, Buffer cells) {
  DecodedChunk decoded;
  CachePrefetch ahead(cells);
  if (catch_damage([&] { decode_chunk(dtype, payload, cells, ahead, decoded); }))
    return std::nullopt;
  decoded.changes.apply_to(cells.data(), cell_bytes(dtype));
  return cells;
}

std::optional<Buffer> decode_on_device(DType dtype, Bytes payload, const Buffer& old) {
  use_emulator();
  const Shape shape = {static_cast<std::int64_t>(old.size() / cell_bytes(dtype))};
  const cuda::Region region(whole_box(shape));
  cuda::Queue queue(cuda::open_device(0));
  // An allocation of its own, so that the emulator sees an access past it.
  const cuda::Address address = queue.allocate(old.size())->address;
  queue.copy_in(address, old);
  const cuda::CodedCells chunk{cuda::Strided(address, region, cell_bytes(dtype)).view(region),
                               cuda::Strided::numbering(shape).view(region), cell_format(dtype),
                               payload};
  const cuda::DecodedChanges decoded = cuda::decode_sparse(queue, {&chunk, 1});
  if (!decoded.chunks[0].decodes) return std::nullopt;
  const cuda::WriteTask task{chunk.cells, decoded.chunks[0].changes};
  const std::uint32_t foreign = cuda::write_changes(queue, {&task, 1}, cuda::WriteMode::kForward);
  const Bytes cells = cuda::download_cells(queue, {&chunk.cells, 1})[0];
  const BoxSums sums({"w", dtype, shape}, region.box());
  if (foreign != 0 || sums.of_cells(old) + decoded.chunks[0].gain != sums.of_cells(cells)) {
    throw std::logic_error("the device's digest is not that of what it wrote");
  }
  return Buffer(cells.begin(), cells.end());
}

}  // namespace

// A dtype, a size, and a payload, which is taken to be of the sparse route.
void parse_chunk_on_device(Bytes input) {
  WireReader reader(input, "the input");
  const DType dtype = kDeviceDTypes[reader.fixed<std::uint8_t>() % kDeviceDTypes.size()];
  const Buffer old = device_cells_for(dtype, reader.fixed<std::uint8_t>());
  Buffer payload;
  put_bytes(payload, reader.rest());
  if (payload.empty()) fail_bad_chunk();
  payload[0] -= low_bits(payload[0], kRouteBits);
  const std::optional<Buffer> cells = decode_on_device(dtype, payload, old);
  if (cells != decode_on_host(dtype, payload, old))
    throw std::logic_error("the back ends disagree");
  if (!cells) fail_bad_chunk();
}

std::vector<Buffer> valid_device_chunks() {
  constexpr std::uint8_t kSize = 200;
  std::vector<Buffer> inputs;
  Random random(4);
  for (std::uint8_t kind = 0; kind < 3; ++kind) {
    const DType dtype = kDeviceDTypes[kind];
    const Buffer old = device_cells_for(dtype, kSize);
    Buffer next = old;
    for (std::size_t at = 0; at < next.size(); at += cell_bytes(dtype)) {
      // Nearly all of the smallest cells change, so that their class lists the others.
      const bool is_small = (next[at + cell_bytes(dtype) - 1] & 0x7F) < (kind == 2 ? 0x10 : 0x3B);
      if (random() % 100 < (is_small ? 90 : 3)) next[at] += 1 + random() % 3;
    }
    put_bytes(inputs.emplace_back(Buffer{kind, kSize}),
              encode_cells(dtype, kind == 1 ? Profile::kSliceable : Profile::kSmallest, old, next));
  }
  return inputs;
}

}  // namespace sparsesync::test
