#pragma once

#include <span>

#include "base/file.h"
#include "sparsesync/weights.h"

// The patch that a mirror is in the middle of. It is on disk, whole, before the first write.
namespace sparsesync {

void write_journal(const File& file, std::span<const BlockPatch> patches);

// Finishes the patch. Throws CorruptError at the first frame that is damaged or does not fit.
void replay_journal(Bytes journal, Target& target);

}  // namespace sparsesync
