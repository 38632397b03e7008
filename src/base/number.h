#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace sparsesync {

// Absent unless the text is all decimal digits, and fits.
inline std::optional<std::uint64_t> parse_number(std::string_view text) {
  std::uint64_t number = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, number);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

}  // namespace sparsesync
