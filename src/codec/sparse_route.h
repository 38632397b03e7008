#pragma once

#include "codec/changes.h"
#include "kernels/bits.h"

// Codes which cells of each exponent class changed, and by what step.
namespace sparsesync {

// Room that is enough for put_sparse.
std::size_t sparse_bound_bytes(const ChangeScan& scan);
// With no exponent mask in the scan's format there is one class, and the result is sliceable.
void put_sparse(BitWriter& writer, const ChangeScan& scan, CachePrefetch& ahead);
// The changes come class by class. `changes` has room for every cell.
void take_sparse(BitReader& reader, const CellFormat& format, Bytes old_cells, CachePrefetch& ahead,
                 Changes& changes);

}  // namespace sparsesync
