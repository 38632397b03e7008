#pragma once

#include <cstdint>

namespace sparsesync {

enum class BackendChoice : std::uint8_t { kAuto, kHost, kCuda, kEmulated };

// What SPARSESYNC_BACKEND says now. Throws std::invalid_argument if it is none of these.
BackendChoice backend_choice();

}  // namespace sparsesync
