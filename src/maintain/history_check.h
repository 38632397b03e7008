#pragma once

#include <optional>
#include <string>

#include "stream/reader.h"

namespace sparsesync {

// Why a worker that has nothing, or only the base, could not rebuild the tip. Absent if the
// manifests since the newest anchor are one history, and all their objects are there in full. It
// reads no bucket.
std::optional<std::string> find_gap(StreamReader& reader, const Manifest& tip, const Index& index,
                                    const Deadline& deadline);

}  // namespace sparsesync
