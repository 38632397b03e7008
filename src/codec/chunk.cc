#include "codec/chunk.h"

#include "base/thread_scratch.h"
#include "codec/dense_routes.h"
#include "codec/sparse_route.h"

namespace sparsesync {
namespace {

Buffer encode_whole(const CellFormat& format, Bytes cells) {
  thread_local auto& scratch = make_thread_scratch<Buffer>();
  scratch.assign(1, static_cast<std::uint8_t>(Route::kPlanes));
  put_planes(scratch, format, cells);
  if (scratch.size() > cells.size()) {
    scratch.assign(1, static_cast<std::uint8_t>(Route::kRaw));
    put_bytes(scratch, cells);
  }
  return scratch;
}

Buffer encode_relative(const ChangeScan& scan, Bytes new_cells, CachePrefetch& ahead) {
  thread_local auto& scratch = make_thread_scratch<Buffer>();
  const CellFormat& format = scan.format();
  // Once nearly every cell changes, saying which ones did saves nothing and takes longer.
  const bool codes_all = scan.has_nearly_all_changed();
  std::uint8_t* out = room_for(
      scratch, codes_all ? all_steps_bound_bytes(scan.cells(), format) : sparse_bound_bytes(scan));
  BitWriter writer(out);
  writer.put(static_cast<std::uint8_t>(codes_all ? Route::kSteps : Route::kSparse), kRouteBits);
  writer.put(format.exponent_mask != 0 ? 1 : 0, 1);
  if (codes_all) {
    put_all_steps(writer, format, scan.old_cells(), new_cells);
  } else {
    put_sparse(writer, scan, ahead);
  }
  return {out, writer.end()};
}

}  // namespace

CellFormat scan_format(DType dtype, Profile profile) {
  CellFormat format = cell_format(dtype);
  if (profile == Profile::kSliceable) format.exponent_mask = 0;
  return format;
}

Buffer encode_chunk(const ChangeScan& scan, Bytes new_cells, CachePrefetch& ahead) {
  const auto is_small = [&](std::size_t bytes) {
    return is_small_payload(bytes, new_cells.size());
  };
  Buffer whole;
  if (scan.has_nearly_all_changed()) {
    const std::size_t likely = estimate_all_steps_bytes(scan.format(), scan.old_cells(), new_cells);
    if (!is_small(likely)) whole = encode_whole(scan.format(), new_cells);
    if (!whole.empty() && whole.size() < likely - likely / 32) return whole;
  }
  Buffer relative = encode_relative(scan, new_cells, ahead);
  if (whole.empty() && !is_small(relative.size())) whole = encode_whole(scan.format(), new_cells);
  return std::move(whole.empty() || relative.size() < whole.size() ? relative : whole);
}

Buffer encode_cells(DType dtype, Profile profile, Bytes old_cells, Bytes new_cells) {
  thread_local auto& scan = make_thread_scratch<ChangeScan>();
  scan.run(scan_format(dtype, profile), old_cells, new_cells);
  CachePrefetch ahead(old_cells);
  return encode_chunk(scan, new_cells, ahead);
}

Buffer encode_whole_chunk(DType dtype, Bytes cells) {
  return encode_whole(cell_format(dtype), cells);
}

Route route_of(Bytes payload) {
  if (payload.empty()) fail_bad_chunk();
  return static_cast<Route>(low_bits(payload[0], kRouteBits));
}

bool is_sliceable(Bytes payload) {
  const Route route = route_of(payload);
  return route == Route::kPlanes || route == Route::kRaw || (payload[0] >> kRouteBits & 1) == 0;
}

void decode_chunk(DType dtype, Bytes payload, Bytes old_cells, CachePrefetch& ahead,
                  DecodedChunk& out) {
  CellFormat format = cell_format(dtype);
  const Route route = route_of(payload);
  out.is_sparse = route == Route::kSparse;
  out.changes.make_room(old_cells.size() / format.bytes, format.bytes);
  std::uint8_t* new_cells = out.changes.new_bits.data();
  if (route == Route::kPlanes) {
    take_planes(payload.subspan(1), format, {new_cells, old_cells.size()});
  } else if (route == Route::kRaw) {
    if (payload.size() != 1 + old_cells.size()) fail_bad_chunk();
    std::memcpy(new_cells, &payload[1], old_cells.size());
  } else {
    BitReader reader(payload);
    reader.take(kRouteBits);
    if (reader.take(1) == 0) format.exponent_mask = 0;
    if (out.is_sparse) {
      take_sparse(reader, format, old_cells, ahead, out.changes);
    } else {
      take_all_steps(reader, format, old_cells, new_cells);
    }
    reader.finish();
  }
}

}  // namespace sparsesync
