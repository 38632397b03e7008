#pragma once

#include "codec/changes.h"
#include "codec/route.h"
#include "sparsesync/delta.h"

// One chunk: bits in, bits out. An unchanged chunk has no payload at all.
namespace sparsesync {

// The format to start a ChangeScan with.
CellFormat scan_format(DType dtype, Profile profile);

// Real weights never compress to this share, so a payload within it is not compared with the whole.
inline bool is_small_payload(std::size_t payload_bytes, std::size_t chunk_bytes) {
  return payload_bytes * 5 <= chunk_bytes * 2;
}

// Codes a chunk that has changes by its cheapest route, or nearly so. A payload is never more than
// one byte larger than the cells.
Buffer encode_chunk(const ChangeScan& scan, Bytes new_cells, CachePrefetch& ahead);
// The same, for a chunk that has not been scanned.
Buffer encode_cells(DType dtype, Profile profile, Bytes old_cells, Bytes new_cells);
// The same, without old values.
Buffer encode_whole_chunk(DType dtype, Bytes cells);

[[nodiscard]] Route route_of(Bytes payload);
// Whether a cell comes out right even if the other cells' old values are wrong.
[[nodiscard]] bool is_sliceable(Bytes payload);

// Kept from one chunk to the next for its memory.
struct DecodedChunk {
  bool is_sparse = false;
  // If it is not sparse, only new_bits is set, and it holds every cell.
  Changes changes;
};

// Safe on any payload: it throws CorruptError, or gives some cells. Only a digest shows that they
// are the right ones.
void decode_chunk(DType dtype, Bytes payload, Bytes old_cells, CachePrefetch& ahead,
                  DecodedChunk& out);

}  // namespace sparsesync
