#pragma once

#include "backend/quantized_source.h"
#include "ranks/collective.h"

namespace sparsesync {

// Gives each block that spans shards the largest peak that any rank has found in it. A tensor's
// peaks go to one rank and back, so that none receives those of all.
void merge_peaks_together(QuantizedSource& weights, GroupCall& call);

}  // namespace sparsesync
