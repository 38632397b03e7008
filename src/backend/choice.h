#pragma once

#include <cstdint>
#include <string>

namespace sparsesync {

enum class BackendChoice : std::uint8_t { kAuto, kHost, kCuda, kEmulated };

// What SPARSESYNC_BACKEND says now. Throws std::invalid_argument if it is none of these.
BackendChoice backend_choice();
// Its very text.
std::string backend_setting();

}  // namespace sparsesync
