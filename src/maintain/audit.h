#pragma once

#include <string>
#include <vector>

#include "sparsesync/stream.h"
#include "stream/client.h"

namespace sparsesync {

struct AuditFindings : Audit {
  std::vector<std::string> problems;

  void require_sound() const {
    if (problems.empty()) return;
    fail<CorruptError>("the stream is damaged. The first problem of {}: {}", problems.size(),
                       problems[0]);
  }
};

// Reads every retained object, and rebuilds every version in a temporary copy of the weights.
AuditFindings audit_stream(StreamClient& client, const std::optional<fs::path>& spool_folder,
                           CallContext& context);

}  // namespace sparsesync
