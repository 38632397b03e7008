#pragma once

#include "sparsesync/weights.h"

namespace sparsesync {

// The cells in another dtype: in `scratch`, or in place if it is the same.
Bytes cast_to(DType to, DType from, Bytes cells, Buffer& scratch);
// Source::read, with a cast if need be.
Bytes read_as(const Source& source, std::size_t shard, const Box& box, DType dtype,
              Buffer& scratch);

}  // namespace sparsesync
