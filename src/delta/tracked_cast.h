#pragma once

#include "delta/change_log.h"

namespace sparsesync {

// Tracker::cast. Only the cells that change are written.
void cast_and_note(Source& master, Target& working, ChangeLog& log, Work& work);

}  // namespace sparsesync
