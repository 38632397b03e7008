#pragma once

#include "backend/change_log.h"

namespace sparsesync {

// Tracker::cast.
void cast_and_note(Source& master, Target& working, ChangeLog& log, CallContext& context);

}  // namespace sparsesync
