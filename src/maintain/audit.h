#pragma once

#include <string>
#include <vector>

#include "stream/client.h"

namespace sparsesync {

struct Audit {
  std::uint64_t oldest = 0;  // That is retained.
  std::uint64_t newest = 0;
  std::uint64_t rebuilt = 0;      // Versions that were decoded, and had the right digests.
  std::uint64_t checksummed = 0;  // Versions with nothing to start from, whose objects are sound.
  std::uint64_t anchors = 0;
  std::uint64_t spans = 0;
  std::vector<std::string> problems;
};

// Reads every retained object, and rebuilds every version in a temporary copy of the weights.
Audit audit_stream(StreamClient& client, const std::optional<fs::path>& spool_folder,
                   CallContext& context);

}  // namespace sparsesync
