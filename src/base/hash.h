#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "sparsesync/bytes.h"

namespace sparsesync {

using Hash128 = std::array<std::uint8_t, 16>;  // In xxHash's canonical, big-endian order.

std::uint64_t hash64(Bytes bytes);  // XXH3-64
Hash128 hash128(Bytes bytes);       // XXH3-128

std::string to_hex(const Hash128& hash);
std::string to_hex(std::uint64_t value);
std::optional<std::uint64_t> parse_hex64(std::string_view text);

}  // namespace sparsesync
