#pragma once

#include "analyze/costs.h"
#include "base/json.h"

namespace sparsesync {

// Every figure that the terminal and the HTML report show. docs/analyze.md lists the fields.
Json summarize(const Measurements& run, const Link& link);

}  // namespace sparsesync
