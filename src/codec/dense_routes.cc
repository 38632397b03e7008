#include "codec/dense_routes.h"

#include "base/compress.h"
#include "base/thread_scratch.h"
#include "codec/steps.h"

namespace sparsesync {
namespace {

// Moving the sign to the low end leaves the exponent alone in the top byte.
int plane_rotation(const CellFormat& format) {
  return format.sign_magnitude ? 1 : 0;
}

template <typename Cell>
Cell zigzag_step(const Steps<Cell> coding, Cell old_cell, Cell new_cell) {
  const Cell step = coding.between(old_cell, new_cell);
  return static_cast<Cell>(step << 1) ^ Steps<Cell>::sign_fill(step);
}

template <typename Cell>
Cell unzigzag(Cell value) {
  return static_cast<Cell>(value >> 1) ^ static_cast<Cell>(0 - (value & 1));
}

template <typename Cell>
int fit_pivot(const Steps<Cell> coding, Bytes old_cells, Bytes new_cells) {
  const std::size_t count = old_cells.size() / sizeof(Cell);
  PivotFit<Cell> fit;
  for (std::size_t i = 0; i < count; i += PivotFit<Cell>::stride(count)) {
    const auto old_cell = load<Cell>(old_cells.data(), i);
    fit.add(zigzag_step(coding, old_cell, load<Cell>(new_cells.data(), i)),
            coding.exponent(old_cell));
  }
  return fit.pivot();
}

template <typename Cell>
std::size_t estimate_steps(const Steps<Cell> coding, Bytes old_cells, Bytes new_cells) {
  const std::size_t count = old_cells.size() / sizeof(Cell);
  const std::size_t stride = count / 2048 | 1;
  const int pivot = fit_pivot(coding, old_cells, new_cells);
  std::size_t bits = 0;
  for (std::size_t i = 0; i < count; i += stride) {
    const auto old_cell = load<Cell>(old_cells.data(), i);
    bits += size_code_bits(zigzag_step(coding, old_cell, load<Cell>(new_cells.data(), i)),
                           Steps<Cell>::order(pivot, coding.exponent(old_cell)));
  }
  return bits * stride / 8;
}

template <typename Cell>
void put_steps(BitWriter& writer, const Steps<Cell> coding, Bytes old_cells, Bytes new_cells) {
  const std::size_t count = old_cells.size() / sizeof(Cell);
  const int pivot = fit_pivot(coding, old_cells, new_cells);
  BitWriter local = writer;
  local.put(static_cast<std::uint64_t>(pivot), kPivotBits);
  for (std::size_t i = 0; i < count; ++i) {
    const auto old_cell = load<Cell>(old_cells.data(), i);
    local.put_size(zigzag_step(coding, old_cell, load<Cell>(new_cells.data(), i)),
                   Steps<Cell>::order(pivot, coding.exponent(old_cell)));
  }
  writer = local;
}

template <typename Cell>
void take_steps(BitReader& reader, const Steps<Cell> coding, Bytes old_cells,
                std::uint8_t* new_cells) {
  BitReader local = reader;
  const auto pivot = static_cast<int>(local.take(kPivotBits));
  for (std::size_t i = 0; i < old_cells.size() / sizeof(Cell); ++i) {
    const auto old_cell = load<Cell>(old_cells.data(), i);
    const std::uint64_t value =
        local.take_size(Steps<Cell>::order(pivot, coding.exponent(old_cell)));
    store(new_cells, i, coding.after(old_cell, unzigzag(static_cast<Cell>(value))));
  }
  reader = local;
}

// Shifts, unlike std::rotl, are vectorised by the compiler.
template <typename Cell>
void split_plane(const std::uint8_t* __restrict cells, std::size_t count, int rotation, int plane,
                 std::uint8_t* __restrict out) {
  constexpr int kTop = Steps<Cell>::kBits - 1;
  for (std::size_t i = 0; i < count; ++i) {
    const auto cell = load<Cell>(cells, i);
    const auto rotated = rotation != 0 ? static_cast<Cell>(cell << 1 | cell >> kTop) : cell;
    out[i] = static_cast<std::uint8_t>(rotated >> (8 * plane));
  }
}

template <typename Cell>
void join_planes(const std::uint8_t* __restrict planes, std::size_t count, int rotation,
                 std::uint8_t* __restrict cells) {
  constexpr int kTop = Steps<Cell>::kBits - 1;
  for (std::size_t i = 0; i < count; ++i) {
    Cell cell = 0;
    for (std::size_t plane = 0; plane < sizeof(Cell); ++plane) {
      cell |= static_cast<Cell>(Cell{planes[plane * count + i]} << (8 * plane));
    }
    store(cells, i, rotation != 0 ? static_cast<Cell>(cell >> 1 | cell << kTop) : cell);
  }
}

}  // namespace

std::size_t estimate_all_steps_bytes(const CellFormat& format, Bytes old_cells, Bytes new_cells) {
  return with_cell_type(format.bytes, [&]<typename Cell>(Cell) {
    return estimate_steps(Steps<Cell>(format), old_cells, new_cells);
  });
}

void put_all_steps(BitWriter& writer, const CellFormat& format, Bytes old_cells, Bytes new_cells) {
  with_cell_type(format.bytes, [&]<typename Cell>(Cell) {
    put_steps(writer, Steps<Cell>(format), old_cells, new_cells);
  });
}

void take_all_steps(BitReader& reader, const CellFormat& format, Bytes old_cells,
                    std::uint8_t* new_cells) {
  with_cell_type(format.bytes, [&]<typename Cell>(Cell) {
    take_steps(reader, Steps<Cell>(format), old_cells, new_cells);
  });
}

void put_planes(Buffer& out, const CellFormat& format, Bytes cells) {
  thread_local auto& plane_scratch = make_thread_scratch<Buffer>();
  thread_local auto& zstd_scratch = make_thread_scratch<Buffer>();
  const std::size_t count = cells.size() / format.bytes;
  const Bytes plain(room_for(plane_scratch, count), count);
  for (int plane = 0; plane < static_cast<int>(format.bytes); ++plane) {
    with_cell_type(format.bytes, [&]<typename Cell>(Cell) {
      split_plane<Cell>(cells.data(), count, plane_rotation(format), plane, plane_scratch.data());
    });
    const Bytes packed = compress(plain, Content::kNoise, zstd_scratch);
    put_sized(out, packed.size() < count ? packed : plain);
  }
}

void take_planes(Bytes payload, const CellFormat& format, std::span<std::uint8_t> cells) {
  thread_local auto& scratch = make_thread_scratch<Buffer>();
  const std::size_t count = cells.size() / format.bytes;
  std::uint8_t* planes = room_for(scratch, cells.size());
  WireReader reader(payload, "a chunk");
  for (std::size_t plane = 0; plane < format.bytes; ++plane) {
    const Bytes stored = reader.sized();
    if (stored.size() == count) {
      std::memcpy(planes + plane * count, stored.data(), count);
    } else {
      decompress(stored, {planes + plane * count, count}, "a chunk");
    }
  }
  reader.expect_end();
  with_cell_type(format.bytes, [&]<typename Cell>(Cell) {
    join_planes<Cell>(planes, count, plane_rotation(format), cells.data());
  });
}

}  // namespace sparsesync
