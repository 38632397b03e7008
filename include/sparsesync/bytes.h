#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace sparsesync {

using Bytes = std::span<const std::uint8_t>;
using Buffer = std::vector<std::uint8_t>;

}  // namespace sparsesync
