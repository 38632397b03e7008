#pragma once

#include <cstdint>

// What `sparsesync serve` and its clients share beyond plain HTTP. docs/format.md defines it.
namespace sparsesync::http_protocol {

// In a request: answer once the object exists, or after so many milliseconds. A 404 repeats it if
// all of that time has passed.
inline constexpr const char* kWaitHeader = "Sparsesync-Wait";
// With status 202: the object is on its way to a relay, so ask again.
inline constexpr const char* kPendingHeader = "Sparsesync-Pending";
inline constexpr std::uint64_t kLongestWaitMs = 10'000;

}  // namespace sparsesync::http_protocol
