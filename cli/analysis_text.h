#pragma once

#include <string>

#include "base/json.h"

namespace sparsesync::cli {

// A summary as tables for a terminal, with the verdict last, where a long output ends.
std::string analysis_text(const Json& summary);

}  // namespace sparsesync::cli
