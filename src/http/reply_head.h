#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sparsesync {

// The status line and the headers of a reply. Each of `headers` is like "Name: value".
std::string reply_head(int status, const std::vector<std::string>& headers,
                       std::uint64_t body_bytes, bool keeps_alive);

}  // namespace sparsesync
