#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

// What `sparsesync serve` and its clients share beyond plain HTTP. docs/format.md defines it.
namespace sparsesync::http_protocol {

// In a request: answer once the object exists, or after so many milliseconds. A 404 repeats it if
// all of that time has passed.
inline constexpr const char* kWaitHeader = "Sparsesync-Wait";
// With status 202: the object is on its way to a relay, so ask again.
inline constexpr const char* kPendingHeader = "Sparsesync-Pending";
inline constexpr std::uint64_t kLongestWaitMs = 10'000;

inline std::optional<std::uint64_t> parse_number(std::string_view text) {
  std::uint64_t number = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, number);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

}  // namespace sparsesync::http_protocol
